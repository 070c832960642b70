"""New tensors in the place of a module's weights, on which derivatives can be taken in the middle of training."""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from modules.curvature.lazy import LazyWeight
from modules.curvature.sharded import Gather, sharded_linear
from modules.isolation import undisturbed
from modules.ranks import count_parameters, gather_weight, is_sharded, own_slice, raise_others_failure, whole_shape

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
SHARDED_SHARE = 0.25  # of the model. Fewer measured weights, such as an adapter's, are quicker to gather once


def runs_in_step(module: nn.Module) -> bool:
    """Return whether each pass gathers weights, so that all ranks must run the same batches."""
    return any(map(is_sharded, module.parameters()))


def stays_sharded(module: nn.Module, measured: Collection[Tensor]) -> bool:
    """Return whether each rank differentiates by its slice of the measured weights, and not by a whole copy."""
    share = sum(map(count_parameters, measured)) / sum(map(count_parameters, module.parameters()))
    return runs_in_step(module) and share > SHARDED_SHARE


@contextmanager
def stand_ins(module: nn.Module, measured: Collection[str], *, widen: bool) -> Iterator[list[Tensor]]:
    """Act as `undisturbed`, with a new tensor in place of each weight. All ranks must enter.

    Yield the leaves of those that are `measured`, which alone take gradients. They are slices if `stays_sharded`.

    DDP and ZeRO hang their hooks on the real weights, and so see nothing. A leaf may share its weight's memory: rebind
    its `data`, and never write to it. Any other matrix is widened, unpacked or gathered only while it is read.
    """
    named = dict(module.named_parameters())
    owned = {submodule: dict(submodule._parameters.items()) for submodule in module.modules()}
    rewritten = {weights.get("weight") for owner, weights in owned.items() if getattr(owner, "max_norm", None)}
    chosen = [named[name] for name in measured]
    sliced = stays_sharded(module, chosen)
    leaves = {weight: _leaf(weight, widen, sliced, weight in rewritten).requires_grad_() for weight in chosen}
    replacements = {}
    for weight in named.values():
        if weight not in leaves:
            replacements[weight] = _frozen(weight, widen, weight in rewritten)
            continue
        with torch.enable_grad():
            replacements[weight] = Gather.apply(leaves[weight], whole_shape(weight)) if sliced else leaves[weight]

    with undisturbed(module):
        for member, parameters in owned.items():
            member._parameters = {name: replacements.get(weight) for name, weight in parameters.items()}  # type: ignore[arg-type]
            for kind in _HOOKS:
                hooks = vars(member)[kind].items()
                vars(member)[kind] = OrderedDict(pair for pair in hooks if not _from_deepspeed(pair[1]))
            if widen:
                member._buffers = {name: None if old is None else widened(old) for name, old in member._buffers.items()}
            matrix: Any = parameters.get("weight")
            if getattr(matrix, "quant_state", None) and isinstance(member, nn.Linear):
                member.forward = partial(_packed_linear, member, matrix)  # type: ignore[method-assign]
            elif sliced and matrix in leaves and type(member).forward is nn.Linear.forward:
                member.forward = partial(sharded_linear, member, leaves[matrix])  # type: ignore[arg-type]
        yield list(leaves.values())


def widened(tensor: Tensor) -> Tensor:
    """Return a half-precision tensor in float32, and any other as it is."""
    return tensor.float() if is_narrow(tensor) else tensor


def is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize < 4


def _fetch(weight: Tensor) -> Tensor:
    if not is_sharded(weight):
        return weight.data
    raise_others_failure()
    return gather_weight(weight)


def _leaf(weight: Tensor, widen: bool, sliced: bool, copied: bool) -> nn.Parameter:
    values = own_slice(_fetch(weight)) if sliced else _fetch(weight)
    dtype = torch.float32 if widen and is_narrow(weight) else weight.dtype
    return nn.Parameter(values.to(dtype, copy=sliced or copied), requires_grad=False)


def _frozen(weight: Tensor, widen: bool, copied: bool) -> Any:
    if not weight.is_floating_point() or hasattr(weight, "quant_state"):
        return weight  # quantised
    widens = widen and is_narrow(weight)
    if copied or len(whole_shape(weight)) < 2 or not (widens or is_sharded(weight)):
        return _leaf(weight, widen, sliced=False, copied=copied)
    dtype = torch.float32 if widens else weight.dtype
    return LazyWeight.of(lambda: _fetch(weight).contiguous(), whole_shape(weight), dtype, weight.device)


def _packed_linear(layer: nn.Linear, packed: Any, inputs: Tensor) -> Tensor:
    """Run a 4-bit layer of bitsandbytes, whose own backward pass would leave the unpacked matrix in the graph."""
    from bitsandbytes.functional import dequantize_4bit

    state = packed.quant_state
    autocast = torch.is_autocast_enabled(inputs.device.type)
    dtype = torch.get_autocast_dtype(inputs.device.type) if autocast else inputs.dtype
    matrix = LazyWeight.of(lambda: dequantize_4bit(_fetch(packed), state), state.shape, dtype, inputs.device)
    output = nn.functional.linear(inputs, matrix)
    return (output if layer.bias is None else output + layer.bias).to(inputs.dtype)


def _from_deepspeed(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("deepspeed.")
