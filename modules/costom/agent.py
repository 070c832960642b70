"""A trained bridge, or one of its baselines, that takes part in a dialogue."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from datamodules.batching import Packer
from datamodules.batching.tree import READING_ROW_TOKENS
from datamodules.errors import require_at_least
from datamodules.tom import Question, Scene
from datamodules.tom.batches import BridgePacker, Query, encode_scenes
from datamodules.tom.contexts import Context
from datamodules.tom.scene import Task
from modules.backbone.placement import DType
from modules.backbone.source import DEFAULT_MODEL
from modules.backbone.subject import Subject
from modules.costom.answering import CUT_MARK, answer_quiz
from modules.costom.bridge import Bridge, Method
from modules.costom.scoring import Answered
from modules.costom.settings import resolve_bridge_settings

T = TypeVar("T")
STATE_TOKENS = 20  # the most tokens in an answer about a mental state
_CUT = " […]"


@dataclass(frozen=True)
class Utterance:
    """What an agent says next, and how likely it finds what was really said."""

    text: str
    finished: bool  # whether it ended before its limit
    known: list[str]  # the mental states that MindDial stated first
    log_prob: float | None  # of the real utterance, if the context has one
    tokens: int  # in the real utterance


class Agent:
    """Speaks and answers questions greedily, through a frozen model's bridge.

    Args:
        name: A CoSToM export, or for an untrained method any model.
        method: By default the export's, or else `costom`.
        read_layer: By default the export's, or else the last block of the lower half.
        write_layer: By default the export's, or else the block at 15% of the depth, and no later than the read layer.
        max_new_tokens: Where to cut an utterance.
        max_length: The most tokens in a dialogue with a request and its reply.
        batch_size: How many dialogues to run at once.
        trust_remote_code: Let the model's repository run code of its own.
        revision: A branch, tag or commit of the hub repository, or for a local adapter, of its base model.
        dtype: The weights' precision. By default bfloat16 on a GPU that has it, and otherwise float32.
        device: Where the model runs. By default the first GPU, if there is one.
    """

    def __init__(
        self,
        name: str = DEFAULT_MODEL,
        method: Method | None = None,
        read_layer: int | None = None,
        write_layer: int | None = None,
        max_new_tokens: int = 48,
        max_length: int = 2048,
        batch_size: int = 8,
        trust_remote_code: bool = False,
        revision: str | None = None,
        dtype: DType | None = None,
        device: str | None = None,
    ) -> None:
        require_at_least(1, "model", max_new_tokens=max_new_tokens)
        self.subject = Subject(
            name,
            batch_size=batch_size,
            trust_remote_code=trust_remote_code,
            revision=revision,
            dtype=dtype,
            device=device,
        )
        self.source = self.subject.source
        self.chat = self.subject.chat
        self.settings = resolve_bridge_settings(self.source, name, method, read_layer, write_layer)
        self.method = self.settings.method
        self.questions: dict[str, str] = self.source.settings.get("questions", {})  # as training asked, by mental state
        self.max_new_tokens = max_new_tokens
        self.max_length = max_length
        row_packer = Packer("tree" if self.chat.takes_trees else "flat", READING_ROW_TOKENS)
        self.packer = BridgePacker(row_packer, self.chat.spell("?")[-1])

    def reply(self, turns: Sequence[str], speaker: str | None = None, task: Task = "negotiate") -> str:
        """Return the next utterance, after turns such as "Ana: I need water.".

        The turns give the speakers' names. `speaker` is by default whoever did not speak last, or else Bob or Alice.
        """
        return self.speak([Context.after(turns, speaker, task)])[0].text

    def read_mind(self, turns: Sequence[str], speaker: str | None = None) -> dict[str, str]:
        """Return what `speaker` takes the other's desire, belief and intention to be. `[…]` marks a cut."""
        return self._read_minds([Context.after(turns, speaker)])[0]

    def speak(self, contexts: Sequence[Context]) -> list[Utterance]:
        """Write the next utterance of each context. MindDial first states the partner's mental states."""
        stated = self._state_minds(contexts)
        scenes = [
            context.with_questions([context.instruct(known)]) for context, known in zip(contexts, stated, strict=True)
        ]
        encoded = self.encode(scenes, self.max_new_tokens)
        spoken = self._map_batches(encoded, self._speak_batch)
        return [
            Utterance(text, finished, known, log_prob if query.question.answer else None, query.exchange.reply_length)
            for (text, finished, log_prob), known, [query] in zip(spoken, stated, encoded, strict=True)
        ]

    def answer(self, scenes: Sequence[Scene]) -> list[Answered]:
        """Answer every question of the scenes, in order. MindDial states the partner's mind before choosing a turn."""
        if self.method.startswith("minddial"):
            scenes = self._with_stated_minds(scenes)
        return self._answer(scenes)

    def encode(self, scenes: Sequence[Scene], room: int = STATE_TOKENS) -> list[list[Query]]:
        """Tokenise each scene's questions, leaving `room` tokens for an answer."""
        return [encode_scenes([scene], self.chat, self.max_length, room) for scene in scenes]

    def load_bridge(self) -> Bridge:
        """Return the bridge. The weights load at the first call."""
        subject = self.subject
        if not subject.loaded:
            subject.configure_model()
            if self.method == "full_lora" and self.source.adapter:
                subject.backbone.add_second_adapter(self.source.adapter)
                subject.backbone.requires_grad_(False).eval()
        trained = bool(self.source.adapter)
        return Bridge(subject.backbone, self.settings.read_layer, self.settings.write_layer, trained, self.method)

    @contextmanager
    def running(self) -> Iterator[Bridge]:
        """Yield the bridge, to be run without gradients and at the model's precision."""
        bridge = self.load_bridge()
        with torch.no_grad(), self.subject.placement.autocast():
            yield bridge

    def _speak_batch(self, bridge: Bridge, queries: list[Query]) -> list[tuple[str, bool, float]]:
        """Return each query's reply, whether that ended, and the log-probability of the real utterance."""
        exchanges = [query.exchange for query in queries]
        limits = [min(query.room, self.max_new_tokens) for query in queries]
        replies = bridge.generate(self.subject.place(self.packer.prompts(exchanges)), limits, self.chat.stop_ids)
        log_probs = [0.0] * len(queries)
        if any(query.question.answer for query in queries):
            batch = self.subject.place(self.packer.replies(exchanges))
            log_probs = batch.targets.totals(bridge.log_probs(batch)).tolist()
        return [(*self.chat.read_reply(ids), log_prob) for ids, log_prob in zip(replies, log_probs, strict=True)]

    def _answer(self, scenes: Sequence[Scene]) -> list[Answered]:
        return self._map_batches(self.encode(scenes), self._answer_batch)

    def _answer_batch(self, bridge: Bridge, queries: list[Query]) -> list[Answered]:
        return answer_quiz(bridge, self.subject.place(self.packer.quiz([queries])), self.chat)

    def _state_minds(self, contexts: Sequence[Context]) -> list[list[str]]:
        """Return what MindDial says of each context's partner before it speaks. Other methods say nothing."""
        minds = self._read_minds(contexts) if self.method.startswith("minddial") else [{} for _ in contexts]
        return [[text.removesuffix(_CUT).rstrip(".") for text in mind.values()] for mind in minds]

    def _with_stated_minds(self, scenes: Sequence[Scene]) -> list[Scene]:
        """Return the scenes with the partner's stated mental states in each request for a turn."""
        contexts = [
            Context.after(scene.turns, question.speaker, scene.task)
            for scene in scenes
            for question in scene.questions
            if question.tier == "next_turn"
        ]
        requests = map(Context.instruct, contexts, self._state_minds(contexts))

        def restate(question: Question) -> Question:
            return replace(question, text=next(requests).text) if question.tier == "next_turn" else question

        return [replace(scene, questions=tuple(map(restate, scene.questions))) for scene in scenes]

    def _read_minds(self, contexts: Sequence[Context]) -> list[dict[str, str]]:
        scenes = [context.with_questions(context.ask_mind(self.questions)) for context in contexts]
        answers = (" ".join(answered.answer.replace(CUT_MARK, _CUT).split()) for answered in self._answer(scenes))
        return [{str(question.kind): next(answers) for question in scene.questions} for scene in scenes]

    def _map_batches(self, scenes: list[list[Query]], run: Callable[[Bridge, list[Query]], list[T]]) -> list[T]:
        outputs: list[T] = []
        with self.running() as bridge:
            for batch_scenes in self.subject.in_batches(scenes):
                outputs += run(bridge, [query for queries in batch_scenes for query in queries])
        return outputs
