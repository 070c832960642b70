"""The edge of stability: the Hessian as the optimiser sees it (Cohen et al., arXiv 2103.00065 and 2207.14484).

On a quadratic, an optimiser with learning rate η and preconditioner P diverges once η λ_max(P⁻¹H) passes a threshold.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from modules.curvature.hessian import Hessian
from modules.curvature.space import Space
from modules.optimizer_state import TrainedWeight, learning_rates


@dataclass(frozen=True)
class Preconditioner:
    """The optimiser's P, with each group's rate and threshold folded in, relative to the group nearest its edge."""

    scale: Tensor  # P^-½
    decays: list[float]  # of each weight, where the optimiser adds the decay to the gradient, and so to the Hessian
    rate_over_threshold: float  # of that group. Times the top eigenvalue, it is 1 at the edge

    def multiply(self, hessian: Hessian, vector: Tensor) -> Tensor:
        """Return P^-½ H P^-½ v, which is symmetric and has the eigenvalues of P⁻¹H."""
        scaled = vector * self.scale
        product = hessian(scaled)
        for total, part, decay in zip(*map(hessian.space.split, (product, scaled)), self.decays, strict=True):
            total.add_(part, alpha=decay)
        return product.mul_(self.scale)


def read_preconditioner(
    weights: Sequence[TrainedWeight | None], space: Space, gradient: Tensor
) -> Preconditioner | None:
    """Return the preconditioner, or None for an optimiser without a theory, and for Adam before its first step."""
    trained = [weight for weight in weights if weight]
    if not all(isinstance(weight.optimizer, torch.optim.SGD | torch.optim.Adam) for weight in trained):
        return None
    if not any(isinstance(weight.optimizer, torch.optim.SGD) or weight.has_state for weight in trained):
        return None
    rates = learning_rates(weights)
    scaled_rates = [rate / _threshold(weight) if weight else 0.0 for weight, rate in zip(weights, rates, strict=True)]
    highest = max(scaled_rates)
    relative_rates = [rate / highest for rate in scaled_rates]
    scale = space.join(
        (_inverse_denominator(weight, space.gather_weight(gradient, place)) * relative_rates[place]).sqrt()
        for place, weight in enumerate(weights)
    )
    decays = [0.0 if not weight or _decouples(weight) else float(weight.group["weight_decay"]) for weight in weights]
    return Preconditioner(scale, decays, max(weight.lr / _threshold(weight) for weight in trained))


def _threshold(weight: TrainedWeight) -> float:
    """Return the η λ at which the iteration has an eigenvalue of -1, so that its oscillation no longer dies down."""
    group = weight.group
    if isinstance(weight.optimizer, torch.optim.Adam):
        beta = float(group["betas"][0])
        shrinkage = weight.lr * group["weight_decay"] if _decouples(weight) else 0.0
        return max(2 - shrinkage, 1e-9) * (1 + beta) / (1 - beta)
    momentum = float(group["momentum"])
    if group["nesterov"]:
        return 2 * (1 + momentum) / (1 + 2 * momentum)
    return 2 * (1 + momentum) / (1 - group["dampening"] if momentum else 1)


def _decouples(weight: TrainedWeight) -> bool:
    return isinstance(weight.optimizer, torch.optim.AdamW) or bool(weight.group.get("decoupled_weight_decay"))


def _inverse_denominator(weight: TrainedWeight | None, gradient: Tensor) -> Tensor:
    """Return P⁻¹ for one weight: 1 under SGD, 1 / (√v̂ + ε) under Adam, and 0 if it takes no steps.

    A step on this gradient would raise v̂ to at least (1 - β₂) g², so that is its floor. Without it, the embedding of a
    token that training has not met would have a P⁻¹ of 1 / ε, and would make the whole eigenvalue.
    """
    if weight and isinstance(weight.optimizer, torch.optim.SGD):
        return torch.ones_like(gradient)
    if not (weight and weight.has_state):
        return torch.zeros_like(gradient)
    beta = float(weight.group["betas"][1])
    second_moment = weight.read("max_exp_avg_sq" if weight.group["amsgrad"] else "exp_avg_sq").to(gradient)
    corrected = second_moment / (1 - beta ** float(weight.read("step")))
    return 1 / (corrected.maximum((1 - beta) * gradient.square()).sqrt() + weight.group["eps"])
