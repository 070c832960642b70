"""A bridge, or a baseline, that takes part in a dialogue."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from lightning.pytorch.utilities import move_data_to_device

from datamodules.batching import Packer
from datamodules.batching.tree import READING_ROW_TOKENS
from datamodules.errors import require_at_least
from datamodules.tom import Scene
from datamodules.tom.batches import BridgePacker, Query, encode_scenes
from datamodules.tom.contexts import Context
from datamodules.tom.scene import Task
from modules.backbone.placement import Placement
from modules.backbone.source import DEFAULT_MODEL
from modules.costom.answering import CUT_MARK, answer_quiz
from modules.costom.bridge import Bridge, Method
from modules.costom.module import CoSToM
from modules.costom.scoring import Answered

T = TypeVar("T")
STATE_TOKENS = 20


@dataclass(frozen=True)
class Utterance:
    text: str
    finished: bool
    known: list[str]  # what MindDial stated first
    log_prob: float | None  # of what was really said
    tokens: int  # in that


class Agent:
    """Speaks and answers greedily. The prompts are patched once, and new tokens use the KV cache.

    Args:
        name: A CoSToM export, or for an untrained method any model.
        method: By default an export's own, or else `costom`.
        read_layer: By default an export's own, or else 4.
        write_layer: By default an export's own, or else 0.
        max_new_tokens: Where to cut an utterance.
        max_length: The most tokens in a dialogue with a request and its reply.
        batch_size: Dialogues at once.
        trust_remote_code: Let the model's repository run code of its own.
        revision: A branch, tag or commit of the hub repository, or for a local adapter, of its base model.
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
        **kwargs: Any,
    ) -> None:
        require_at_least(1, "model", max_new_tokens=max_new_tokens, batch_size=batch_size)
        self.module = CoSToM(
            read_layer, write_layer, method, name=name, trust_remote_code=trust_remote_code, revision=revision
        )
        self.placement, self.chat = Placement(**kwargs), self.module.chat
        self.max_new_tokens, self.max_length, self.batch_size = max_new_tokens, max_length, batch_size
        self.packer = BridgePacker(
            Packer("tree" if self.chat.takes_trees else "flat", READING_ROW_TOKENS), self.chat.spell("?")[-1]
        )
        self.on_batch: Callable[[int, int], None] = lambda *_: None  # gets how many are done, and of how many

    def reply(self, turns: Sequence[str], speaker: str | None = None, task: Task = "negotiate") -> str:
        """The next utterance, after turns such as "Alice: I need water."."""
        return self.speak([Context.after(turns, speaker, task)])[0].text

    def read_mind(self, turns: Sequence[str], speaker: str | None = None) -> dict[str, str]:
        """What `speaker` takes the other's desire, belief and intention to be."""
        return self._read_minds([Context.after(turns, speaker)])[0]

    def speak(self, contexts: Sequence[Context]) -> list[Utterance]:
        first = self._read_minds(contexts) if self.module.method.startswith("minddial") else [{} for _ in contexts]
        known = [[text.rstrip(".") for text in own.values()] for own in first]
        scenes = [each.with_questions([each.instruct(own)]) for each, own in zip(contexts, known, strict=True)]

        def say(bridge: Bridge, queries: list[Query]) -> list[tuple[str, bool, float]]:
            exchanges, limits = [each.exchange for each in queries], [min(x.room, self.max_new_tokens) for x in queries]
            replies = bridge.generate(self.place(self.packer.prompts(exchanges)), limits, self.chat.stop_ids)
            totals = [0.0] * len(queries)
            if any(each.question.answer for each in queries):
                batch = self.place(self.packer.replies(exchanges))
                totals = batch.targets.totals(bridge.log_probs(batch)).tolist()
            return [(*self.chat.read_reply(ids), total) for ids, total in zip(replies, totals, strict=True)]

        encoded = self.encode(scenes, self.max_new_tokens)
        return [
            Utterance(text, finished, own, total if query.question.answer else None, query.exchange.reply_length)
            for (text, finished, total), own, [query] in zip(
                self._in_batches(encoded, say), known, encoded, strict=True
            )
        ]

    def answer(self, scenes: Sequence[Scene]) -> list[Answered]:
        def answer(bridge: Bridge, queries: list[Query]) -> list[Answered]:
            return answer_quiz(bridge, self.place(self.packer.quiz([queries])), self.chat)

        return self._in_batches(self.encode(scenes), answer)

    def encode(self, scenes: Sequence[Scene], room: int = STATE_TOKENS) -> list[list[Query]]:
        return [encode_scenes([scene], self.chat, self.max_length, room) for scene in scenes]

    def place(self, batch: T) -> T:
        return move_data_to_device(batch, self.placement.torch_device)

    @contextmanager
    def running(self) -> Iterator[Bridge]:
        """The weights load at first use."""
        device, dtype = self.placement.torch_device, self.placement.torch_dtype
        if not hasattr(self.module, "backbone"):
            self.module.load_backbone(dtype)
            self.module.to(device).eval()
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            yield self.module.bridge

    def _read_minds(self, contexts: Sequence[Context]) -> list[dict[str, str]]:
        scenes = [each.with_questions(each.ask_mind(self.module.questions)) for each in contexts]
        answers = (" ".join(each.answer.removesuffix(CUT_MARK).split()) for each in self.answer(scenes))
        return [{str(each.kind): next(answers) for each in scene.questions} for scene in scenes]

    def _in_batches(self, scenes: list[list[Query]], work: Callable[[Bridge, list[Query]], list[T]]) -> list[T]:
        found: list[T] = []
        with self.running() as bridge:
            for start in range(0, len(scenes), self.batch_size):
                found += work(bridge, [query for own in scenes[start:][: self.batch_size] for query in own])
                self.on_batch(min(len(scenes), start + self.batch_size), len(scenes))
        return found
