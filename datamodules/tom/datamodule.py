"""The data module for CoSToM: a source's scenes, split by conversation and packed for the bridge."""

import random
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from datamodules.batching import ChatFormat, Layout, Packer, WindowDataModule, WindowLoader
from datamodules.errors import InputError, require_at_least, setting
from datamodules.holdout import HELD_OUT, Holdout
from datamodules.overlap import RowText
from datamodules.probing import ProbeSet
from datamodules.splits import SPLITS, STAGE_SPLITS, Split, SplitVersion, divide, draw_sides, read_sides
from datamodules.tom.batches import BridgePacker, Conversation, encode_scenes
from datamodules.tom.builtin import generate_scenes
from datamodules.tom.casino import read_casino
from datamodules.tom.jsonl import read_jsonl
from datamodules.tom.negotiation_tom import read_negotiation_tom
from datamodules.tom.persuasive_tom import read_persuasive_tom
from datamodules.tom.probes import label_scenes
from datamodules.tom.scene import Scene, by_conversation, swap_names
from datamodules.tom.swapping import swap_dialogues


class ToMDataModule(WindowDataModule):
    """Dialogues and questions. An example is a whole conversation, so that one pass serves all its questions.

    Args:
        chat: The model's chat format.
        source: The data set or format. `builtin` is synthetic.
        path: A local file or folder for the source. Without it, negotiation_tom and casino are downloaded.
        split_path: A JSON file that lists the conversations of `train`, `valid` and `test`.
        val_fraction: The share of conversations for validation, where there is no other split.
        test_fraction: Likewise for testing.
        seed: Seeds the split, the built-in dialogues and the swapped control.
        split_version: The rule that draws the split. A run keeps the one that it began with.
        score_trained: Also score held-out conversations that were trained on, to measure what was memorised.
        builtin_sizes: How many training, validation and test dialogues to generate.
        batch_size: Conversations per device and step.
        num_workers: Processes per device that pack batches ahead.
        max_rounds: Train on the questions of at most this many of a conversation's rounds, drawn anew each epoch.
        swap_names: Also train on each conversation with Alice and Bob exchanged, which doubles an epoch.
        layout: `tree` computes shared prefixes once. `flat` gives the same results, with one question a row.
        max_length: The most tokens in a dialogue with one question and its answer. More is refused.
        max_row_tokens: Where a tree continues in a new row. The mask's memory is quadratic in this.
        max_new_tokens: Where to cut a generated answer, unless the right one is longer.
        max_archive_mb: The most MiB that an archive may unpack to.
    """

    probing_hint = "Probes need answers that recur in training and validation. Add such conversations"

    def __init__(
        self,
        chat: ChatFormat,
        source: Literal["builtin", "negotiation_tom", "casino", "persuasive_tom", "jsonl"] = "builtin",
        path: str | None = None,
        split_path: str | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        seed: int = 0,
        builtin_sizes: tuple[int, int, int] = (128, 32, 64),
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
    ) -> None:
        super().__init__(batch_size, num_workers, split_version, score_trained)
        require_at_least(1, "data", max_rounds=max_rounds, max_new_tokens=max_new_tokens)
        require_at_least(1, "data", max_length=max_length, max_row_tokens=max_row_tokens)
        require_at_least(0, "data", builtin_sizes=min(builtin_sizes))
        if source == "builtin" and (path or split_path):
            raise InputError(
                f"The built-in dialogues read no file. Say what yours is, as in {setting('data.source', 'jsonl')}."
            )
        if source in {"jsonl", "persuasive_tom"} and not path:
            raise InputError(f"{setting('data.source', source)} needs {setting('data.path')}.")
        self.chat = chat
        self.source = source
        self.path, self.split_path = (
            Path(location).expanduser() if location else None for location in (path, split_path)
        )
        self.fractions = (val_fraction, test_fraction)
        self.seed = seed
        self.builtin_sizes = builtin_sizes
        self.max_rounds = max_rounds
        self.swap_names = swap_names
        self.max_length = max_length
        self.max_new_tokens = max_new_tokens
        self.max_archive_mb = max_archive_mb
        self.packer = BridgePacker(Packer(layout if chat.takes_trees else "flat", max_row_tokens), chat.spell("?")[-1])
        self.to_predict: list[Scene] | None = None  # by default, all of a user's own file, or else the test split
        self._encoded: dict[str, Any] = {}

    @cached_property
    def holdout(self) -> Holdout[list[Scene]]:
        """The conversations of the three splits, with none that was trained on among the held-out ones."""
        given, unsplit = self._given
        conversations = {split: by_conversation(scenes) for split, scenes in given.items()}
        holdout = Holdout(conversations, _dialogue_texts, self.history)
        if unsplit:
            holdout.draw(*self.fractions, self.seed)
            holdout.return_to_training([] if self.score_trained else HELD_OUT)
        holdout.leave_out_trained(self.splits_with_trained_rows)
        return holdout

    @cached_property
    def scenes(self) -> dict[Split, list[Scene]]:
        """Each split's scenes, in the order of their source."""
        given, unsplit = self._given
        scenes = {}
        for split, conversations in self.holdout.splits.items():
            names = {conversation[0].conversation for conversation in conversations}
            scenes[split] = [scene for scene in given["train" if unsplit else split] if scene.conversation in names]
        return scenes

    def has_split(self, split: Split) -> bool:
        return bool(self.scenes[split])

    def digests(self) -> dict[str, str]:
        if self.source == "builtin" and not self.to_predict:
            return {f"builtin/{split}": sha256(repr(self._generated[split]).encode()).hexdigest() for split in SPLITS}
        return self.files.digests

    def training_fingerprints(self) -> frozenset[int]:
        return self.holdout.training_fingerprints()

    def seen_counts(self) -> dict[Split, int]:
        return self.holdout.seen

    def setup(self, stage: str) -> None:
        """Read and tokenise all that the stage will need, so that a fault in the last test row shows at once."""
        self.fitting |= stage == "fit"
        if stage == "predict":
            self._encoded["predict"] = [
                self._encode(conversation) for conversation in by_conversation(self._scenes_to_predict())
            ]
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

    def train_dataloader(self) -> WindowLoader:
        return self.training_loader(self._encoded["train"], self.packer.lesson, _answer_tokens, draw=self._draw_rounds)

    def val_dataloader(self) -> WindowLoader:
        """Return the validation loader.

        While fitting, validation takes only the loss; on its own, it is scored like a test.
        """
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        return self._exams("val", loss=True, quiz=not fitting)

    def test_dataloader(self) -> WindowLoader:
        return self._exams("test", loss=False, quiz=True)

    def predict_dataloader(self) -> WindowLoader:
        conversations = self._encoded["predict"]
        return self.loader(conversations, partial(self.packer.quiz, both=self._ranks_could_differ(conversations)), len)

    def loss_examples(self) -> tuple[Sequence, Callable]:
        return [queries for queries, _ in self._encoded["val"]] or self._encoded["train"], self.packer.lesson

    def probe_set(self) -> ProbeSet | None:
        return label_scenes(self.scenes["train"], self.scenes["val"], self.chat)

    @cached_property
    def _generated(self) -> dict[Split, list[Scene]]:
        sizes = zip(SPLITS, self.builtin_sizes, strict=True)
        return {split: generate_scenes(split, count, self.seed) for split, count in sizes}

    @cached_property
    def _given(self) -> tuple[dict[Split, list[Scene]], bool]:
        """The scenes by the split that comes with them, and whether none does, so that all count as training."""
        if self.source == "builtin":
            return self._generated, False
        scenes, sides = self._read()
        if self.split_path:
            sides = read_sides(self.files, self.split_path)
        if not sides and self.split_version == 1:
            sides = draw_sides((scene.conversation for scene in scenes), *self.fractions, self.seed)
        asked = [scene for scene in scenes if scene.questions]
        if not sides:
            return {"train": asked}, True
        return divide(asked, lambda scene: scene.conversation, sides), False

    def _read(self) -> tuple[list[Scene], dict[str, Split] | None]:
        if self.source == "negotiation_tom":
            return read_negotiation_tom(self.files, self.path, self.max_archive_mb), None
        if self.source == "casino":
            return read_casino(self.files, self.path)
        assert self.path is not None
        if self.source == "jsonl":
            return read_jsonl(self.files, self.path, read_groups=self.split_version > 1), None
        return read_persuasive_tom(self.files, self.path), None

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

    def _encode(self, scenes: list[Scene], *, choices: bool = True) -> Conversation:
        return encode_scenes(scenes, self.chat, self.max_length, self.max_new_tokens, choices=choices)

    def _training_examples(self) -> list[Conversation]:
        scenes = self.scenes["train"]
        scenes = [*scenes, *map(swap_names, scenes)] if self.swap_names else scenes
        return [self._encode(conversation, choices=False) for conversation in by_conversation(scenes)]

    def _exam_examples(self, split: Split) -> list[tuple[Conversation, Conversation]]:
        """Return each conversation, beside its questions on another's dialogue if there is another."""
        conversations = by_conversation(self.scenes[split])
        swapped = swap_dialogues(conversations, self.seed) if len(conversations) > 1 else [[] for _ in conversations]
        return list(zip(list(map(self._encode, conversations)), map(self._encode, swapped), strict=True))

    def _draw_rounds(self, conversation: Conversation, rng: random.Random) -> Conversation:
        rounds = sorted({len(query.scene.turns) for query in conversation})
        drawn = rng.sample(rounds, min(len(rounds), self.max_rounds or len(rounds)))
        return [query for query in conversation if len(query.scene.turns) in drawn]

    def _exams(self, split: Split, *, loss: bool, quiz: bool) -> WindowLoader:
        pairs = self._encoded[split]
        collate = partial(
            self.packer.exam, loss=loss, quiz=quiz, both=self._ranks_could_differ(original for original, _ in pairs)
        )
        return self.loader(pairs, collate, lambda pair: _answer_tokens(pair[0]))

    def _ranks_could_differ(self, conversations: Iterable[Conversation]) -> bool:
        """Return whether one rank might only choose while another only generates.

        Under ZeRO-3 they would then wait for ever.
        """
        return (
            self.world_size > 1
            and len({bool(query.options) for conversation in conversations for query in conversation}) > 1
        )


def _dialogue_texts(conversation: list[Scene]) -> list[RowText]:
    """Return the conversation's dialogues, but for those that another continues."""
    dialogues = {scene.turns for scene in conversation}
    continued = {turns[:length] for turns in dialogues for length in range(1, len(turns))}
    return [RowText(turns) for turns in sorted(dialogues - continued)]


def _answer_tokens(conversation: Conversation) -> int:
    return sum(query.exchange.reply_length for query in conversation)
