"""A weight that is widened, unpacked or gathered only for the operation that reads it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
WIDENED_AT_ONCE = 2**22  # entries of a matrix
_LOOK_UPS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor)


class LazyWeight(Tensor):
    """Has a weight's shape and device, and no memory.

    It acts below autograd, which therefore saves this object and not its values, at every order of derivative. A view
    of it, such as the transpose in a backward pass, is lazy too.

    Args:
        fetch: Returns the values, contiguous, in this type or a narrower one.
        outline: A tensor on the meta device, with the shape and the type to present.
        device: Where `fetch` puts the values.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    fetch: Callable[[], Tensor]
    outline: Tensor

    @staticmethod
    def __new__(cls, fetch: Callable[[], Tensor], outline: Tensor, device: torch.device) -> "LazyWeight":
        weight = Tensor._make_wrapper_subclass(
            cls, outline.shape, outline.stride(), outline.storage_offset(), dtype=outline.dtype, device=device
        )
        weight.fetch = fetch
        weight.outline = outline
        return weight

    @classmethod
    def of(
        cls, fetch: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "LazyWeight":
        return cls(fetch, torch.empty(shape, dtype=dtype, device="meta"), device)

    def materialise(self) -> Tensor:
        return self.fetch().to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, *others = args
        if isinstance(first, LazyWeight):

            def on_fetched() -> Any:
                return operation(first.fetch(), *others, **kwargs)

            if operation in _LOOK_UPS:
                return on_fetched().to(first.dtype)
            if operation.is_view and isinstance(outline := operation(first.outline, *others, **kwargs), Tensor):
                return cls(on_fetched, outline, first.device)
        elif operation is aten.mm.default:
            return _multiply_in_blocks(first, others[0].fetch())
        args, kwargs = tree_map_only(LazyWeight, LazyWeight.materialise, (args, kwargs))
        return operation(*args, **kwargs)


def _multiply_in_blocks(inputs: Tensor, matrix: Tensor) -> Tensor:
    """Return `inputs @ matrix` in the inputs' type. An output layer in float32 would outweigh all the activations."""
    inner, outer = matrix.shape
    if matrix.dtype == inputs.dtype or matrix.numel() <= WIDENED_AT_ONCE:
        return inputs @ matrix.to(inputs.dtype)
    if outer > inner:
        blocks = matrix.split(max(1, WIDENED_AT_ONCE // inner), 1)
        return torch.cat([inputs @ block.to(inputs.dtype) for block in blocks], 1)
    rows = max(1, WIDENED_AT_ONCE // outer)
    product = inputs.new_zeros(len(inputs), outer)
    for columns, block in zip(inputs.split(rows, 1), matrix.split(rows), strict=True):
        product.addmm_(columns, block.to(inputs.dtype))
    return product
