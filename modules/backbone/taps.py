"""Ways into the residual stream. Blocks count from 0, and layer n is block n's output, before the final norm.

Taps on one layer act in the order in which they were entered.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from datamodules import InputError
from modules.backbone.kernels.forwards import replaced_forwards

_PROJECTION = re.compile(r"(self_attn|self_attention|attention|attn)\.(o_proj|dense|c_proj|out_proj)")


class Taps:
    """Context managers over a Hugging Face causal LM, which is as it was once they end."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._config, self._tuples = model.config.get_text_config(), False  # whether the blocks return tuples
        depth = self._config.num_hidden_layers
        for owner in (*model.get_decoder().modules(), *model.modules()):
            for name, child in owner.named_children():
                if isinstance(child, nn.ModuleList) and len(child) == depth:
                    self._owner, self._name, self.blocks = owner, name, child
                    return
        raise InputError(f"Cannot find a list of {depth} blocks in {type(model).__name__}.")

    @contextmanager
    def read(self, layers: Iterable[int]) -> Iterator[dict[int, Tensor]]:
        """Collect each layer's states, [rows, width, hidden], from the latest forward pass."""
        states: dict[int, Tensor] = {}

        def keep(layer: int) -> Callable[[Tensor], Tensor]:
            def store(hidden: Tensor) -> Tensor:
                states[layer] = hidden
                return hidden

            return store

        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(self.edit(layer, keep(layer)))
            yield states

    def replace(self, layer: int, slots: Tensor, states: Tensor) -> AbstractContextManager[None]:
        """Put `states`, [n, hidden], at `slots`, [n]. Gradients flow into them."""
        return self.edit(layer, lambda old: old.flatten(0, 1).index_copy(0, slots, states.to(old)).view_as(old))

    def add(self, layer: int, shift: Tensor) -> AbstractContextManager[None]:
        """Add `shift`, which broadcasts to [rows, width, hidden]."""
        return self.edit(layer, lambda old: old + shift.to(old))

    @property
    def attending(self) -> dict[int, nn.Module]:
        """Attention's output projection, in each block that has one. Its input is the heads' outputs, side by side."""
        found = [(n, own) for n, block in enumerate(self.blocks) for own in block.named_modules()]
        if not (projections := {n: module for n, (name, module) in found if _PROJECTION.fullmatch(name)}):
            raise InputError(f"Cannot find the attention heads of a {self._config.model_type} model.")
        return projections

    @contextmanager
    def read_heads(self) -> Iterator[dict[int, Tensor]]:
        """Collect each query head's output, [rows, width, heads, dim], by block."""
        outputs: dict[int, Tensor] = {}

        def keep(layer: int, module: nn.Module, inputs: Any) -> None:
            outputs[layer] = inputs[0].unflatten(-1, (self._config.num_attention_heads, -1))

        with ExitStack() as stack:
            for layer, projection in self.attending.items():
                stack.enter_context(projection.register_forward_pre_hook(partial(keep, layer)))
            yield outputs

    @contextmanager
    def edit_heads(self, layer: int, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """`change` maps [rows, width, heads x dim] to the same."""
        with self.attending[layer].register_forward_pre_hook(lambda _, inputs: change(inputs[0])):
            yield

    def skip_to(self, layer: int, states: Tensor) -> AbstractContextManager[None]:
        """Run no block up to `layer`, and go on from `states`, which `read` has collected there for the same input."""
        output = (states, None) if self._tuples else states
        return replaced_forwards(list(self.blocks[: layer + 1]), lambda *args, **kwargs: output)

    @contextmanager
    def stop_after(self, layer: int) -> Iterator[None]:
        """Run no block beyond `layer`. (Leaving a pass by an exception would corrupt ZeRO-3's module stack.)"""
        before = getattr(self._owner, self._name)
        setattr(self._owner, self._name, self.blocks[: self._checked(layer) + 1])
        try:
            yield
        finally:
            setattr(self._owner, self._name, before)

    @contextmanager
    def edit(self, layer: int, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """`change` maps [rows, width, hidden] to the same."""

        def hook(block: nn.Module, inputs: Any, output: Any) -> Any:
            self._tuples = not isinstance(output, Tensor)
            return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])

        with self.blocks[self._checked(layer)].register_forward_hook(hook):
            yield

    def _checked(self, layer: int) -> int:
        if not 0 <= layer < len(self.blocks):
            raise InputError(f"Layer {layer} is out of range: the model's layers are 0 to {len(self.blocks) - 1}.")
        return layer
