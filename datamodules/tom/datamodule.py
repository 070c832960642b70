"""The data module for CoSToM: a source's scenes, split by conversation and packed for the bridge."""

import random
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from datamodules.batching import ChatFormat, Layout, Packer, WindowDataModule, WindowLoader
from datamodules.errors import InputError, require_at_least, setting
from datamodules.fingerprints import Fingerprints
from datamodules.holdout import HELD_OUT, Holdout
from datamodules.probing import ProbeSet
from datamodules.row_keys import RowText
from datamodules.sequences import Mapped
from datamodules.splits import SPLITS, STAGE_SPLITS, Split, SplitVersion
from datamodules.tom.batches import BridgePacker, Conversation, answer_tokens, on_mental_states
from datamodules.tom.exams import EvalExample, pack_exam, pack_speech
from datamodules.tom.jsonl import read_jsonl
from datamodules.tom.lessons import LessonSampler, LossInputs, pack_lessons
from datamodules.tom.names import draw_names
from datamodules.tom.probes import label_scenes
from datamodules.tom.real_turns import RealTurns
from datamodules.tom.scene import Scene, by_conversation, swap_names
from datamodules.tom.sources import WITHOUT_NAMES, Source, SourceName
from datamodules.tom.swapping import swap_dialogues
from datamodules.tom.token_cache import ConversationEncoder

SPEECH_BATCH_SIZE = 32  # requests to speak that make one example, so that they are generated together
MEASURED_QUESTIONS = 4


class ToMDataModule(WindowDataModule):
    """Dialogues and questions. An example is a whole conversation, so that one pass serves all its questions.

    Args:
        chat: The model's chat format.
        source: The data set or format. `builtin` is synthetic, and `builtin+bigtom` adds BigToM's stories to it.
        path: A local file or folder for the source. Without it, negotiation_tom, casino and bigtom are downloaded.
        split_path: A JSON file that lists the conversations of `train`, `valid` and `test`.
        val_fraction: The share of conversations for validation, where there is no other split.
        test_fraction: Likewise for testing.
        seed: Seeds the split, the built-in dialogues, drawn names and the controls.
        split_version: The rule that draws the split. A run keeps the one that it began with. Under 1, negotiation_tom
            and casino also keep Alice and Bob in training, and have no full stop after their answers.
        score_trained: Also score held-out conversations that were trained on, to measure what was memorised.
        builtin_sizes: How many training, validation and test conversations to generate. Each is two twins.
        batch_size: Conversations per device and step.
        num_workers: Processes per device that pack batches ahead.
        max_rounds: Train on the questions of at most this many of a conversation's rounds, drawn anew each epoch.
        swap_names: Also train on each conversation with Alice and Bob exchanged, which doubles an epoch.
        layout: `tree` computes shared prefixes once. `flat` gives the same results, with one question a row.
        max_length: The most tokens in a dialogue with one question and its answer. More is refused.
        max_row_tokens: Where a tree continues in a new row. The mask's memory is quadratic in this.
        max_new_tokens: Where to cut a generated answer, unless the right one is longer.
        max_archive_mb: The most MiB that an archive may unpack to.
        control_conversations: On how many held-out conversations, drawn at random, the untrained and the swapped
            control answer too. Each takes as long as the bridge.
        speech_contexts: In how many held-out contexts the bridge speaks when it is scored. 0 for none.
    """

    probing_hint = "Probes need answers that recur in training and validation. Add such conversations"

    def __init__(
        self,
        chat: ChatFormat,
        source: SourceName = "builtin",
        path: str | None = None,
        split_path: str | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        seed: int = 0,
        builtin_sizes: tuple[int, int, int] = (160, 24, 120),
        batch_size: int = 1,
        num_workers: int = 0,
        max_rounds: int | None = None,
        swap_names: bool = False,
        layout: Layout = "tree",
        max_length: int = 2048,
        max_row_tokens: int = 4096,
        max_new_tokens: int = 32,
        max_archive_mb: float = 256,
        split_version: SplitVersion = 2,
        score_trained: bool = False,
        control_conversations: int = 32,
        speech_contexts: int = 64,
    ) -> None:
        super().__init__(batch_size, num_workers, split_version, score_trained)
        require_at_least(1, "data", max_rounds=max_rounds, max_new_tokens=max_new_tokens)
        require_at_least(1, "data", max_length=max_length, max_row_tokens=max_row_tokens)
        require_at_least(0, "data", builtin_sizes=min(builtin_sizes))
        require_at_least(0, "data", control_conversations=control_conversations, speech_contexts=speech_contexts)
        self.chat = chat
        self.source = source
        self.path, split_file = (Path(location).expanduser() if location else None for location in (path, split_path))
        self.fractions = (val_fraction, test_fraction)
        self.seed = seed
        self._reader = Source(
            source,
            self.files,
            self.path,
            split_file,
            self.fractions,
            seed,
            split_version,
            builtin_sizes,
            max_archive_mb,
        )
        self.max_rounds = max_rounds
        self.swap_names = swap_names
        self.max_length = max_length
        self.max_new_tokens = max_new_tokens
        self.control_conversations = control_conversations
        self.speech_contexts = speech_contexts
        self._loss_inputs = LossInputs()
        self.packer = BridgePacker(Packer(layout if chat.takes_trees else "flat", max_row_tokens), chat.spell("?")[-1])
        self.to_predict: list[Scene] | None = None  # by default, all of a user's own file, or else the test split
        self._encoded: dict[str, Any] = {}

    @cached_property
    def holdout(self) -> Holdout[list[Scene]]:
        """The conversations of the three splits, with none that was trained on among the held-out ones."""
        given, unsplit = self._reader.given
        conversations = {split: by_conversation(scenes) for split, scenes in given.items()}
        holdout = Holdout.by_texts(conversations, _dialogue_texts, self.history)
        if unsplit:
            holdout.draw(*self.fractions, self.seed)
            holdout.return_to_training([] if self.score_trained else HELD_OUT)
        holdout.leave_out_trained(self.splits_with_trained_rows)
        return holdout

    @cached_property
    def scenes(self) -> dict[Split, list[Scene]]:
        """Each split's scenes, in the order of their source."""
        given, unsplit = self._reader.given
        scenes = {}
        for split, conversations in self.holdout.splits.items():
            names = {conversation[0].conversation for conversation in conversations}
            scenes[split] = [scene for scene in given["train" if unsplit else split] if scene.conversation in names]
        return scenes

    def has_split(self, split: Split) -> bool:
        return bool(self.scenes[split])

    def digests(self) -> dict[str, str]:
        return self.files.digests | ({} if self.to_predict else self._reader.generated_digests())

    def training_fingerprints(self) -> Fingerprints:
        return self.holdout.training_fingerprints()

    def seen_counts(self) -> dict[Split, int]:
        return self.holdout.seen

    def setup(self, stage: str) -> None:
        """Read and tokenise all that the stage will need, so that a fault in the last test row shows at once."""
        self.fitting |= stage == "fit"
        if stage == "predict":
            self._encoded["predict"] = self._encode(by_conversation(self._scenes_to_predict()), "the questions")
            return
        needed = STAGE_SPLITS[stage]
        self.holdout.require_unseen(needed, "conversations")
        if not self.scenes[needed]:
            sizes = ", ".join(f"{len(by_conversation(self.scenes[split]))} {split}" for split in SPLITS)
            raise InputError(
                f"There are no {needed} conversations ({sizes}). "
                f"Add some, or change {setting('data.val_fraction')}, {setting('data.test_fraction')} or the split."
            )
        for split in SPLITS if stage == "fit" else [needed]:
            if split not in self._encoded:
                self._encoded[split] = self._training_examples() if split == "train" else self._exam_examples(split)

    def teach(self, loss_inputs: LossInputs) -> None:
        """Say what the training batches must hold besides the right answers. `CoSToM` calls this in its `setup`.

        Called before the data is set up, it saves tokenising the training split twice.
        """
        if loss_inputs.wrong_choices != self._loss_inputs.wrong_choices:
            self._encoded.pop("train", None)
        self._loss_inputs = loss_inputs
        if self.fitting:
            self.setup("fit")

    def train_dataloader(self) -> WindowLoader:
        conversations = self._encoded["train"]
        questions = (question for scene in self.scenes["train"] for question in scene.questions)
        has_fitting_turns = any(question.tier == "next_turn" for question in questions)
        sampler = LessonSampler(self._loss_inputs, self.max_rounds, RealTurns(self.chat), has_fitting_turns)
        collate = partial(pack_lessons, self.packer)
        return self.training_loader(
            conversations, collate, lambda lesson: answer_tokens(lesson.queries), draw=sampler.draw
        )

    def val_dataloader(self) -> WindowLoader | list[WindowLoader]:
        """Return the validation loaders.

        While fitting, validation takes only the loss; on its own, it is scored like a test.
        """
        if self.trainer is not None and self.trainer.state.fn == "fit":
            return self._exams("val", loss=True, quiz=False)
        return [self._exams("val", loss=True, quiz=True), *self._speech_loaders("val")]

    def test_dataloader(self) -> list[WindowLoader]:
        """Return the loader of questions, and that of requests to speak."""
        return [self._exams("test", loss=False, quiz=True), *self._speech_loaders("test")]

    def predict_dataloader(self) -> WindowLoader:
        conversations = self._encoded["predict"]
        both = self._ranks_could_differ(query.scene for queries in conversations for query in queries)
        return self.loader(conversations, partial(self.packer.quiz, both=both), len)

    def loss_examples(self) -> tuple[Sequence, Callable]:
        conversations = Mapped(attrgetter("queries"), self._encoded["val"]) or self._encoded["train"]
        return Mapped(_opening_questions, conversations), self.packer.answers

    def probe_set(self) -> ProbeSet | None:
        return label_scenes(self.scenes["train"], self.scenes["val"], self.chat)

    def _scenes_to_predict(self) -> list[Scene]:
        if self.to_predict is not None:
            return self.to_predict
        if self.source == "jsonl" and self.path:
            return read_jsonl(self.files, self.path, need_answers=False)
        if not self.scenes["test"]:
            raise InputError(
                f"There is no test split to predict. Pass {setting('dialogue')} and {setting('question')}, or a jsonl "
                "file."
            )
        return self.scenes["test"]

    def _encode(self, conversations: list[list[Scene]], name: str, *, choices: bool = True) -> Sequence[Conversation]:
        encoder = ConversationEncoder(self.chat, self.max_length, self.max_new_tokens, choices)
        return encoder.encode(conversations, self.progress(f"Tokenising {name}"))

    def _training_examples(self) -> Sequence[Conversation]:
        scenes = self.scenes["train"]
        conversations = by_conversation([*scenes, *map(swap_names, scenes)] if self.swap_names else scenes)
        if self.source in WITHOUT_NAMES and self.split_version > 1:
            conversations = [draw_names(conversation, self.seed) for conversation in conversations]
        return self._encode(conversations, "train", choices=self._loss_inputs.wrong_choices)

    def _exam_examples(self, split: Split) -> Sequence[EvalExample]:
        conversations = by_conversation(self.scenes[split])
        count = len(conversations)
        swapped = swap_dialogues(conversations, self.seed) if count > 1 else [[] for _ in conversations]
        controlled = set(random.Random(self.seed).sample(range(count), min(count, self.control_conversations)))
        queries = self._encode(conversations, split)
        swapped_queries = self._encode(swapped, f"{split} on other dialogues")
        return Mapped(partial(_exam_example, queries, swapped_queries, controlled), range(count))

    def _exams(self, split: Split, *, loss: bool, quiz: bool) -> WindowLoader:
        examples = self._encoded[split]
        both = self._ranks_could_differ(self.scenes[split])
        collate = partial(pack_exam, self.packer, loss=loss, quiz=quiz, in_step=self.world_size > 1, both=both)
        return self.loader(examples, collate, lambda example: answer_tokens(on_mental_states(example.queries)))

    def _speech_loaders(self, split: Split) -> list[WindowLoader]:
        """Return the loader of requests to speak, if there are any."""
        queries = RealTurns(self.chat).sample(self.scenes[split], split, self.speech_contexts, self.seed)
        groups = [queries[start : start + SPEECH_BATCH_SIZE] for start in range(0, len(queries), SPEECH_BATCH_SIZE)]
        return [self.loader(groups, partial(pack_speech, self.packer), len)] if groups else []

    def _ranks_could_differ(self, scenes: Iterable[Scene]) -> bool:
        """Return whether one rank might only choose while another only generates.

        Under ZeRO-3 they would then wait for ever.
        """
        has_choices = (bool(question.choices) for scene in scenes for question in scene.questions)
        return self.world_size > 1 and len(set(has_choices)) > 1


def _exam_example(
    queries: Sequence[Conversation], swapped: Sequence[Conversation], controlled: set[int], index: int
) -> EvalExample:
    return EvalExample(queries[index], swapped[index], index in controlled)


def _opening_questions(conversation: Conversation) -> Conversation:
    """Keep a few questions on a conversation's first scene. An instrument goes over them dozens of times."""
    queries = on_mental_states(conversation)
    return [query for query in queries if query.scene is queries[0].scene][:MEASURED_QUESTIONS]


def _dialogue_texts(conversation: list[Scene]) -> list[RowText]:
    """Return the conversation's dialogues, but for those that another continues."""
    dialogues = {scene.turns for scene in conversation}
    continued = {turns[:length] for turns in dialogues for length in range(1, len(turns))}
    return [RowText(turns) for turns in sorted(dialogues - continued)]
