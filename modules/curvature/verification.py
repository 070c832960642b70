"""A check that Hessian-vector products are right for the model at hand.

A fused kernel's backward pass is often not differentiable itself. Autograd then treats its result as a constant, raises
nothing, and gives products that lack that part of the Hessian.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from datamodules import InputError
from datamodules.errors import setting
from modules.curvature.hessian import Hessian
from modules.curvature.objective import Objective, graph_nodes
from modules.ranks import failing_together, gather_in_order

ASYMMETRY_TOLERANCE = 0.01
BF16_ASYMMETRY_TOLERANCE = 0.2
DIFFERENCE_TOLERANCE = 0.02
LONG_STEP = 4e-3  # along a unit vector
SHORT_STEP = 1e-3
SIGNIFICANCE = 5  # an error counts only if it is this many times the disagreement between the two steps


def verify_products(hessian: Hessian) -> None:
    """Raise if the products are not those of a Hessian. All ranks call this, and raise together.

    There are three tests. Each custom autograd function's backward pass must leave a graph. The products must be
    symmetric. And since a custom function can lose a term and pass both, a product through one must equal a difference
    of gradients. That last test needs float32: bf16 would round its steps away.
    """
    objective = hessian.objective
    space = hessian.space
    generator = torch.Generator().manual_seed(0)
    start = space.draw(lambda count: torch.randn(count, dtype=space.dtype, generator=generator))
    direction = hessian(start)
    length = space.length(direction)
    direction = direction.div_(length) if length else start / space.length(start)
    product = hessian(direction)
    hessian.release()

    with failing_together():
        functions = _custom_functions(objective)
    functions = gather_in_order([functions])
    kernels = sorted({name for name, _ in functions})
    if opaque := sorted({name for name, is_opaque in functions if is_opaque}):
        raise _wrong_products("a backward pass leaves no graph", opaque)

    # With w = Hv / |Hv|, a symmetric H has v . Hw = Hv . w = |Hv|.
    asymmetry = abs(space.dot(start, product) - length) / length if length else 0.0
    if asymmetry > (BF16_ASYMMETRY_TOLERANCE if objective.bf16 else ASYMMETRY_TOLERANCE):
        raise _wrong_products(f"they are asymmetric by {asymmetry:.0%}", kernels, objective.bf16)
    if kernels and not objective.bf16:
        error = _error_against_differences(objective, direction, product)
        if error > DIFFERENCE_TOLERANCE:
            raise _wrong_products(f"one is {error:.0%} off a difference of gradients", kernels)


def _custom_functions(objective: Objective) -> list[tuple[str, bool]]:
    """Return the name of each custom autograd function in the first batch's loss, and if autograd is blind to it."""
    if not objective.own_batches:
        return []
    total = objective.loss(0).total
    function_names = []

    def inspect(name: str, results: Any, incoming: Any) -> None:
        tracked = any(gradient is not None and gradient.requires_grad for gradient in incoming)
        function_names.append((name, tracked and any(map(_is_untracked, results))))

    nodes = [node for node in graph_nodes(total) if isinstance(node, BackwardCFunction) or "CppNode" in node.name()]
    for node in nodes:
        node.register_hook(partial(inspect, node.name()))
    if nodes:  # every gradient is linear in this seed, so each should come with a graph
        seed = torch.ones_like(total, requires_grad=True)
        torch.autograd.grad(total, objective.leaves, seed, create_graph=True, allow_unused=True)
    return function_names


def _is_untracked(gradient: Tensor | None) -> bool:
    """Return whether autograd is blind to how a gradient was made.

    `once_differentiable` attaches a node that would raise, but no path to a weight leads through it.
    """
    if gradient is None or not gradient.any():
        return False
    return not gradient.requires_grad or (gradient.grad_fn is not None and gradient.grad_fn.name().endswith("::Error"))


def _error_against_differences(objective: Objective, direction: Tensor, product: Tensor) -> float:
    """Return the product's relative error, or 0 where the differences are too uncertain to show one.

    Rounding, ReLU's kinks and a router's switches all disturb a difference, but differently at each length of step.
    """
    coarse = _central_difference(objective, direction, LONG_STEP)
    fine = _central_difference(objective, direction, SHORT_STEP)
    error = objective.space.length(fine - product)
    uncertainty = objective.space.length(fine - coarse)
    return error / objective.space.length(fine) if error > SIGNIFICANCE * uncertainty else 0.0


def _central_difference(objective: Objective, direction: Tensor, step: float) -> Tensor:
    with objective.shifted(direction, step):
        ahead = objective.gradient().vector
    with objective.shifted(direction, -step):
        behind = objective.gradient().vector
    return (ahead - behind) / (2 * step)


def _wrong_products(evidence: str, kernels: list[str], bf16: bool = False) -> InputError:
    suspects = " or ".join(kernels) or "a hook or a kernel"
    rounding = f" If bf16's rounding is the cause, pass {setting('curvature.dtype', 'float32')}." if bf16 else ""
    return InputError(
        f"The Hessian-vector products of this model are wrong: {evidence}. Probably {suspects} has no second "
        f"derivative. Use plain PyTorch operations in its place, or pass {setting('curvature.top', 0)}.{rounding}"
    )
