"""Many L2 logistic regressions at once: one for each layer and label, each with an L-BFGS of its own.

Each minimises Σ_i loss_i + ‖w‖² / 2C with a free intercept, as scikit-learn does. They share the two products with the
states that a step costs. Tensors are [layers, labels, outputs, features or examples]; a binary label has one output.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from modules.probing.decompositions import eigenpairs, orthonormal_columns

HISTORY = 5
MAX_STEPS = 1000
MAX_TRIALS = 30
LOUD_DIRECTIONS = 32  # evening out more of the states' principal directions saves no further steps
TYPICAL_SLOPE = 0.01  # of p (1 - p) at the optimum; it shapes only the preconditioner
_Pair = tuple[Tensor, Tensor, Tensor]  # a step, the gradient's change, and 1 over their product


def fit_logistic(features: Tensor, targets: Tensor, known: Tensor, c: float, tolerance: float) -> tuple[Tensor, Tensor]:
    """Fit L2 logistic regressions by L-BFGS. Return the weights, and whether each fit converged, [layers, labels].

    Args:
        features: [layers, examples, features], centred. The last is 1.
        targets: [labels, outputs, examples], one-hot.
        known: [labels, 1, examples]: 1 where the example has the label.
        c: The inverse of the penalty.
        tolerance: On the preconditioned gradient, beside the errors, which are tiny where the classes separate.
    """
    layers, _, width = features.shape
    shape = (layers, *targets.shape[:2], -1)
    penalty = features.new_full((width,), 1 / c)
    penalty[-1] = 0
    precondition = _preconditioner(features, c)

    def errors(logits: Tensor) -> Tensor:
        return (logits.sigmoid() if logits.shape[2] == 1 else logits.softmax(2)).sub_(targets).mul_(known)

    def gradient_at(weights: Tensor, errors: Tensor) -> Tensor:
        return (errors.flatten(1, 2) @ features).view(shape).addcmul_(penalty, weights)

    weights = features.new_zeros(*shape[:3], width)
    logits = features.new_zeros(layers, *targets.shape)
    gradient = gradient_at(weights, missed := errors(logits))
    history = deque[_Pair](maxlen=HISTORY)
    for _ in range(MAX_STEPS):
        left = (_dot(gradient, precondition(gradient)) / missed.abs().sum((2, 3), keepdim=True)).sqrt()
        if not (left > tolerance).any():
            break
        # The rest go on for free while any must, until only rounding would move them.
        direction = _direction(gradient, precondition, history).where(left > tolerance / 100, 0)
        shift = (direction.flatten(1, 2) @ features.mT).view(shape)  # logits are linear in the step: trials are cheap
        line = (_dot(penalised := penalty * direction, weights), _dot(penalised, direction))
        length, missed = _search(errors, logits, shift, line, _dot(gradient, direction))
        step = direction.mul_(length)
        weights += step
        logits.addcmul_(shift, length)
        before = gradient
        gradient = gradient_at(weights, missed)
        bend = _dot(step, change := gradient - before)
        history.append((step, change, (1 / bend).where(bend > torch.finfo(bend.dtype).tiny, 0)))
    return weights, ~(left > tolerance)[:, :, 0, 0]


def _preconditioner(features: Tensor, c: float) -> Callable[[Tensor], Tensor]:
    """Return a function that roughly inverts slope · XᵀX + 1/C.

    It treats a few loud directions apart, found by a randomised SVD, and the rest as one.
    """
    centred = features[..., :-1]
    count = min(LOUD_DIRECTIONS, features.shape[2] - 1)
    sketch = torch.randn(count, features.shape[1], generator=torch.Generator().manual_seed(0)).to(features)
    span = orthonormal_columns((sketch @ centred).mT).mT
    span = orthonormal_columns((span @ centred.mT @ centred).mT).mT
    within = span @ centred.mT
    spreads, rotation = eigenpairs(within @ within.mT)
    axes = torch.nn.functional.pad(rotation.mT @ span, (0, 1))
    inverse = 1 / (TYPICAL_SLOPE * spreads.clamp(0)[:, None] + 1 / c)
    rest = inverse[..., :1].repeat(1, 1, features.shape[2])
    rest[..., -1] = 1 / (TYPICAL_SLOPE * features.shape[1])
    excess = inverse - inverse[..., :1]

    def apply(vectors: Tensor) -> Tensor:
        flat = vectors.flatten(1, 2)
        return (flat * rest).baddbmm_(flat @ axes.mT * excess, axes).view_as(vectors)

    return apply


def _direction(gradient: Tensor, precondition: Callable[[Tensor], Tensor], history: deque[_Pair]) -> Tensor:
    """Return the L-BFGS search direction, by Nocedal's two-loop recursion."""
    if not history:
        return -4 * TYPICAL_SLOPE * precondition(gradient)  # at the start p (1 - p) is at most 1/4
    direction = -gradient
    alphas = []
    for step, change, inverse in reversed(history):
        alphas.append(inverse * _dot(step, direction))
        direction.addcmul_(change, alphas[-1], value=-1)
    _, change, inverse = history[-1]
    direction = precondition(direction).mul_((1 / (inverse * _dot(change, precondition(change)))).nan_to_num(1, 1))
    for (step, change, inverse), alpha in zip(history, reversed(alphas), strict=True):
        direction.addcmul_(step, alpha - inverse * _dot(change, direction))
    return direction


def _search(
    errors: Callable[[Tensor], Tensor], logits: Tensor, shift: Tensor, line: tuple[Tensor, Tensor], start: Tensor
) -> tuple[Tensor, Tensor]:
    """Search along a line. Return a step length at which the slope has eased from `start`, and the errors there.

    It goes by slopes alone, since float32 cannot tell late losses apart. The penalty's slope is a + b * length.
    """
    low, length, high = (torch.full_like(start, value) for value in (0, 1, torch.inf))
    for trial in range(MAX_TRIALS + 1):
        missed = errors(logits.addcmul(shift, length))
        slope = _dot(missed, shift) + line[0] + line[1] * length
        short = slope < 0.9 * start
        long = slope > -0.5 * start
        if trial == MAX_TRIALS or not (short | long).any():
            break
        low = length.where(short, low)
        high = length.where(long, high)
        length = torch.where(high.isinf(), 4 * length, (low + high) / 2).where(short | long, length)
    return length, missed


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((2, 3), keepdim=True)
