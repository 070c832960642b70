"""The frozen model: it loads, places and batches for everything that only reads or steers a model."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, TypeVar

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from datamodules.batching import Packer
from datamodules.errors import InputError, require_at_least, setting
from datamodules.text.batches import pack_prompts
from modules.backbone import Backbone, ModelSource, Taps, generate
from modules.backbone.generation import Choose, Sampler, choose_greedily
from modules.backbone.placement import Placement
from modules.backbone.replies import Reply
from modules.backbone.source import DEFAULT_MODEL

T = TypeVar("T")
# Gets the model's taps and a [rows, width] mask of the tokens to steer, or None for all of them.
Steer = Callable[[Taps, Tensor | None], AbstractContextManager[None]]


class Subject(nn.Module):
    """A frozen model to read or steer, with its saved adapter if it has one. The weights load at first use.

    Args:
        name: A hub id, a local model folder, or an earlier run's export.
        device_map: `auto` spreads the blocks over all GPUs, and then the CPU.
        batch_size: How many texts to run at once.
        max_length: The most tokens in a text. A longer one is refused.
        trust_remote_code: Let the model's repository run code of its own.
        thinking: Whether a reasoning model's replies may begin with a thought. By default as it was trained here.
        revision: A branch, tag or commit of the hub repository, or for a local adapter, of its base model.
    """

    backbone: Backbone  # there from `configure_model` until `release`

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
        super().__init__()
        self.name = name
        self.requested_revision = revision
        self.source = ModelSource(name, trust_remote_code, revision)
        self.chat = self.source.chat
        self.chat.template.thinking = thinking
        require_at_least(1, "model", batch_size=batch_size, max_length=max_length)
        self.placement = Placement(**kwargs)
        self.device_map = device_map
        self.batch_size = batch_size
        self.max_length = min(max_length, self.chat.max_length or max_length)
        self.packer = Packer.for_model(self.chat.takes_trees)
        self.on_batch: Callable[[int, int], None] = lambda *_: None  # gets how many items are done, and of how many

    @property
    def loaded(self) -> bool:
        return hasattr(self, "backbone")

    @property
    def source_flags(self) -> dict[str, Any]:
        """The settings with which a training run opens the same weights."""
        revision = {"revision": self.requested_revision} if self.requested_revision else {}
        return {"name": self.source.name, "trust_remote_code": self.source.trust_remote_code} | revision

    @property
    def device(self) -> torch.device:
        """The device for inputs. A model that is spread over several takes them where its embeddings are."""
        if not self.loaded:
            return self.placement.torch_device
        return next(self.backbone.model.get_input_embeddings().parameters()).device

    def configure_model(self) -> None:
        """Load the weights onto their devices, unless they are loaded.

        It has the name of Lightning's hook, so that an instrument loads a `Subject` as it does a LightningModule.
        """
        if not self.loaded:
            device_map = self.device_map or self.placement.torch_device
            self.backbone = Backbone.of(self.source, self.placement.torch_dtype, device_map=device_map)

    def load_for_trainer(self, dtype: torch.dtype) -> None:
        """Load the weights, unless they are loaded, and leave it to a trainer's strategy to place or shard them."""
        if not self.loaded:
            self.backbone = Backbone.of(self.source, dtype)

    def release(self) -> None:
        """Free the weights, to make room for the next model.

        A device map's hooks hold the weights in reference cycles, and the next map counts only memory that is free.
        """
        if self.loaded:
            del self.backbone
        gc.collect()
        torch.cuda.empty_cache()

    def require_room(self, place: str, tokens: int) -> None:
        """Refuse a text of more than `max_length` tokens. `place` names the text in the message."""
        if tokens > self.max_length:
            at_model_limit = self.max_length == self.chat.max_length
            fix = "use another model" if at_model_limit else f"raise {setting('data.max_length')}"
            raise InputError(f"{place}: {tokens} tokens, and the limit is {self.max_length}. Shorten it, or {fix}.")

    def in_batches(self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        """Load the weights, then yield `batch_size` items at a time, and report each finished batch to `on_batch`."""
        self.configure_model()
        for start in range(0, len(items), self.batch_size):
            stop = min(len(items), start + self.batch_size)
            yield items[start:stop]
            self.on_batch(stop, len(items))

    def place(self, batch: T) -> T:
        """Move a batch's tensors to the device for inputs."""
        return move_data_to_device(batch, self.device)

    def write(
        self, prompts: Sequence[list[int]], limit: int, steer: Steer | None = None, seeds: Sequence[str] | None = None
    ) -> list[Reply]:
        """Continue each prompt for at most `limit` tokens. The replies keep their leading and trailing spaces.

        Decoding is greedy, or with a seed for each prompt, samples at temperature 1. Any steering holds from the last
        prompt token on.
        """
        continuations = self.continue_ids(prompts, limit, steer, seeds)
        return [Reply(*self.chat.read_reply(ids, strip=False)) for ids in continuations]

    def continue_ids(
        self, prompts: Sequence[list[int]], limit: int, steer: Steer | None = None, seeds: Sequence[str] | None = None
    ) -> list[list[int]]:
        """Return the tokens of the replies that `write` gives, each with the token that ended it."""
        continuations = []
        for places in self.in_batches(range(len(prompts))):
            choose = Sampler([seeds[place] for place in places], limit, 1.0, self.device) if seeds else choose_greedily
            continuations += self._generate([prompts[place] for place in places], limit, steer, choose)
        return continuations

    def _generate(self, prompts: list[list[int]], limit: int, steer: Steer | None, choose: Choose) -> list[list[int]]:
        # In a tree, a prompt that begins another shares its last slot with it, where the longer must not be steered.
        packer = Packer("flat") if steer and _one_begins_another(prompts) else self.packer
        batch = self.place(pack_prompts(packer, [(ids, limit) for ids in prompts]))
        last_tokens = torch.zeros_like(batch.rows.input_ids)
        last_tokens.view(-1)[batch.tips] = 1
        on_prompt = steer(self.backbone.taps, last_tokens) if steer else nullcontext()
        on_reply = steer(self.backbone.taps, None) if steer else nullcontext()
        stop_ids = self.chat.stop_ids
        return generate(self.backbone, batch.rows, batch.tips, batch.limits, stop_ids, on_prompt, on_reply, choose)


def _one_begins_another(prompts: Sequence[list[int]]) -> bool:
    return any(first != second and first == second[: len(first)] for first, second in pairwise(sorted(prompts)))
