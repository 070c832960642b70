"""Ways into the residual stream. Blocks count from 0, and layer n is block n's output, before the final norm.

Taps on one layer act in the order in which they were entered.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from datamodules import InputError


class Taps:
    """Context managers over a Hugging Face causal LM, which is as it was once they end."""

    def __init__(self, model: PreTrainedModel) -> None:
        depth = model.config.get_text_config().num_hidden_layers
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
                stack.enter_context(self._edit(layer, keep(layer)))
            yield states

    def replace(self, layer: int, slots: Tensor, states: Tensor) -> AbstractContextManager[None]:
        """Put `states`, [n, hidden], at `slots`, [n]. Gradients flow into them."""
        return self._edit(layer, lambda old: old.flatten(0, 1).index_copy(0, slots, states.to(old)).view_as(old))

    def add(self, layer: int, shift: Tensor) -> AbstractContextManager[None]:
        """Add `shift`, which broadcasts to [rows, width, hidden]."""
        return self._edit(layer, lambda old: old + shift.to(old))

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
    def _edit(self, layer: int, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        def hook(block: nn.Module, inputs: Any, output: Any) -> Any:
            return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])

        with self.blocks[self._checked(layer)].register_forward_hook(hook):
            yield

    def _checked(self, layer: int) -> int:
        if not 0 <= layer < len(self.blocks):
            raise InputError(f"Layer {layer} is out of range: the model's layers are 0 to {len(self.blocks) - 1}.")
        return layer
