"""Taps, which read and change the residual stream.

Blocks count from 0, and layer n is block n's output, before the final norm. Taps on one layer act in the order in
which they were entered.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, cast

from torch import Tensor, nn
from transformers import PreTrainedModel

from datamodules import InputError
from datamodules.batching import Rows
from modules.backbone.blocks import find_language_model, locate_blocks
from modules.backbone.forwards import replaced_forwards
from modules.backbone.masks import model_inputs

_OUTPUT_PROJECTION = re.compile(r"(self_attn|self_attention|attention|attn)\.(o_proj|dense|c_proj|out_proj)")


class Taps:
    """Context managers that read or change a language model's states, and leave the model as it was when they end.

    Args:
        model: A Hugging Face causal LM, or a module that holds one, such as a PEFT model or a `Backbone`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._blocks_owner, self._blocks_attribute = locate_blocks(model)
        self.blocks: nn.ModuleList = getattr(self._blocks_owner, self._blocks_attribute)
        self.model = cast(PreTrainedModel, find_language_model(model))
        self._config = self.model.config.get_text_config()
        self._blocks_return_tuples = False

    def run(self, rows: Rows, layers: Collection[int]) -> dict[int, Tensor]:
        """Run packed rows as far as the last of `layers`, and return each layer's states, [rows, width, hidden]."""
        with self.stop_after(max(layers)), self.read(layers) as states:
            self.model.base_model(**model_inputs(self.model, rows), use_cache=False)
        return states

    @contextmanager
    def read(self, layers: Iterable[int]) -> Iterator[dict[int, Tensor]]:
        """Collect each layer's states, [rows, width, hidden], from the latest forward pass."""
        states: dict[int, Tensor] = {}

        def store(layer: int, hidden: Tensor) -> Tensor:
            states[layer] = hidden
            return hidden

        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(self.edit(layer, partial(store, layer)))
            yield states

    def replace(self, layer: int, slots: Tensor, states: Tensor) -> AbstractContextManager[None]:
        """Overwrite the layer's states at `slots`, [n], with `states`, [n, hidden]. Gradients flow into them."""

        def overwrite(hidden: Tensor) -> Tensor:
            return hidden.flatten(0, 1).index_copy(0, slots, states.to(hidden)).view_as(hidden)

        return self.edit(layer, overwrite)

    def add(self, layer: int, shift: Tensor) -> AbstractContextManager[None]:
        """Add `shift` to the layer's states. It broadcasts to [rows, width, hidden]."""
        return self.edit(layer, lambda hidden: hidden + shift.to(hidden))

    @property
    def output_projections(self) -> dict[int, nn.Module]:
        """Return attention's output projection, in each block that has one.

        Its input is the heads' outputs, side by side.
        """
        projections = {}
        for layer, block in enumerate(self.blocks):
            for name, module in block.named_modules():
                if _OUTPUT_PROJECTION.fullmatch(name):
                    projections[layer] = module
        if not projections:
            raise InputError(f"Cannot find the attention heads of a {self._config.model_type} model.")
        return projections

    @contextmanager
    def read_heads(self) -> Iterator[dict[int, Tensor]]:
        """Collect each query head's output, [rows, width, heads, dim], by block."""
        outputs: dict[int, Tensor] = {}

        def store(layer: int, module: nn.Module, inputs: Any) -> None:
            outputs[layer] = inputs[0].unflatten(-1, (self._config.num_attention_heads, -1))

        with ExitStack() as stack:
            for layer, projection in self.output_projections.items():
                stack.enter_context(projection.register_forward_pre_hook(partial(store, layer)))
            yield outputs

    @contextmanager
    def edit_heads(self, layer: int, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Pass the attention heads' outputs, [rows, width, heads x dim], through `change` before their projection."""
        with self.output_projections[layer].register_forward_pre_hook(lambda _, inputs: change(inputs[0])):
            yield

    def skip_to(self, layer: int, states: Tensor) -> AbstractContextManager[None]:
        """Run no block up to `layer`, and go on from `states`, which `read` has collected there for the same input."""
        output = (states, None) if self._blocks_return_tuples else states
        return replaced_forwards(list(self.blocks[: layer + 1]), lambda *args, **kwargs: output)

    @contextmanager
    def stop_after(self, layer: int) -> Iterator[None]:
        """Run no block beyond `layer`. (Leaving a pass by an exception would corrupt ZeRO-3's module stack.)"""
        self._require_layer(layer)
        blocks_before = getattr(self._blocks_owner, self._blocks_attribute)
        setattr(self._blocks_owner, self._blocks_attribute, self.blocks[: layer + 1])
        try:
            yield
        finally:
            setattr(self._blocks_owner, self._blocks_attribute, blocks_before)

    @contextmanager
    def edit(self, layer: int, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Pass the layer's states, [rows, width, hidden], through `change`, which must keep their shape."""

        def hook(block: nn.Module, inputs: Any, output: Any) -> Any:
            self._blocks_return_tuples = not isinstance(output, Tensor)
            return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])

        self._require_layer(layer)
        with self.blocks[layer].register_forward_hook(hook):
            yield

    def _require_layer(self, layer: int) -> None:
        if not 0 <= layer < len(self.blocks):
            raise InputError(f"Layer {layer} is out of range: the model's layers are 0 to {len(self.blocks) - 1}.")
