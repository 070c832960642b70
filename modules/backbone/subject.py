"""A model under study: frozen, with no new adapter, and perhaps spread over several devices."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, TypeVar

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from datamodules.batching import Packer
from datamodules.errors import InputError, require_at_least
from datamodules.text.batches import pack_prompts
from modules.backbone import Backbone, Taps, generate
from modules.backbone.placement import Placement
from modules.backbone.source import DEFAULT_MODEL
from modules.sft import SFT, Reply

T = TypeVar("T")
Steer = Callable[[Taps, Tensor | None], AbstractContextManager[None]]  # gets where to act, [rows, width], or None


class Subject(SFT):
    """A model as it is. Its weights load at first use.

    Args:
        name: A hub id, a local model folder, or an earlier run's export.
        device_map: `auto` spreads the blocks over all GPUs, and then the CPU.
        batch_size: Texts at once.
        max_length: The most tokens in a text. More is refused.
        trust_remote_code: Let the model's repository run code of its own.
        thinking: Whether a reasoning model's replies may begin with a thought. By default as it was trained here.
        revision: A branch, tag or commit of the hub repository, or for a local adapter, of its base model.
    """

    def __init__(
        self,
        name: str = DEFAULT_MODEL,
        device_map: str | None = None,
        batch_size: int = 32,
        max_length: int = 4096,
        trust_remote_code: bool = False,
        thinking: bool | None = None,
        revision: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, trust_remote_code=trust_remote_code, revision=revision, thinking=thinking)
        require_at_least(1, "model", batch_size=batch_size, max_length=max_length)
        self.placement, self.device_map, self.batch_size = Placement(**kwargs), device_map, batch_size
        self.requested_revision = revision
        self.max_length = min(max_length, self.chat.max_length or max_length)
        self.packer = Packer.for_model(self.chat.takes_trees)
        self.on_batch: Callable[[int, int], None] = lambda *_: None  # gets how many are done, and of how many

    def configure_model(self) -> None:
        if self._trainer or hasattr(self, "backbone"):
            return super().configure_model()
        where = self.device_map or self.placement.torch_device
        self.backbone = Backbone.of(self.source, self.placement.torch_dtype, device_map=where)
        self._device = next(self.backbone.model.get_input_embeddings().parameters()).device

    def load_backbone(self, dtype: torch.dtype) -> None:
        self.backbone = Backbone.of(self.source, dtype)

    def release(self) -> None:
        """Make room for the next model. A device map's hooks hold the weights in cycles, and it counts free memory."""
        self._modules.pop("backbone", None)
        gc.collect()
        torch.cuda.empty_cache()

    def resolved_settings(self) -> dict[str, Any]:
        return {}

    def require_room(self, place: str, tokens: int) -> None:
        if tokens > self.max_length:
            mend = "use another model" if self.max_length == self.chat.max_length else "raise --data.max_length"
            raise InputError(f"{place}: {tokens} tokens, and the limit is {self.max_length}. Shorten it, or {mend}.")

    def in_batches(self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        self.configure_model()
        for start in range(0, len(items), self.batch_size):
            yield items[start : start + self.batch_size]
            self.on_batch(min(len(items), start + self.batch_size), len(items))

    def place(self, batch: T) -> T:
        return move_data_to_device(batch, self.device)

    def write(self, prompts: Sequence[list[int]], limit: int, steer: Steer | None = None) -> list[Reply]:
        """Greedy continuations, with their spaces. Any steering holds from the last prompt token on."""
        replies = []
        for some in self.in_batches(prompts):
            # A prompt that begins another shares its last token's slot, where the longer one must not be steered.
            nested = steer and any(a != b and a == b[: len(a)] for a, b in pairwise(sorted(some)))
            packer, taps = Packer("flat") if nested else self.packer, self.backbone.taps
            batch = self.place(pack_prompts(packer, [(ids, limit) for ids in some]))
            at_tips = torch.zeros_like(batch.rows.input_ids)
            at_tips.view(-1)[batch.tips] = 1
            first, then = (steer(taps, where) if steer else nullcontext() for where in (at_tips, None))
            for ids in generate(self.backbone, batch.rows, batch.tips, batch.limits, self.chat.stop_ids, first, then):
                replies.append(Reply(*self.chat.read_reply(ids, strip=False)))
        return replies
