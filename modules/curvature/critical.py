"""What gradients and losses alone tell: the critical learning rate (arXiv 2601.16979), and the gradient's noise."""

import math
from functools import cache

from scipy.optimize import brentq
from torch import Tensor

from modules.curvature.objective import Gradient, Objective

RATE_TOLERANCE = 0.01
MOST_DOUBLINGS = 30
_OVERFLOW = 1e6  # stands for the rise of a loss that is no longer finite


def find_critical_lr(objective: Objective, gradient: Gradient, update: Tensor, start: float) -> float | None:
    """Return the rate η at which the loss at `weights + η * update` comes back up to its present value.

    It is 0 if the update points uphill, and None if no rate raises the loss. The search doubles or halves `start` until
    it has passed that rate. Between the last two it finds the root of rise / η, which on a quadratic is a line.
    """
    slope = objective.space.dot(gradient.vector, update)
    if slope >= 0:
        return 0.0 if slope else None

    @cache
    def rise_per_rate(rate: float) -> float:
        with objective.shifted(update, rate):
            loss = objective.mean_loss()
        return (loss - gradient.loss if math.isfinite(loss) else _OVERFLOW) / rate

    rises = rise_per_rate(start) > 0
    rate = start
    for _ in range(MOST_DOUBLINGS):
        further = rate / 2 if rises else rate * 2
        if (rise_per_rate(further) > 0) != rises:
            return float(brentq(rise_per_rate, rate, further, xtol=1e-300, rtol=RATE_TOLERANCE))
        rate = further
    return None


def estimate_noise_scale(objective: Objective, gradient: Gradient, examples: int) -> float | None:
    """Return tr Σ / ‖G‖² in examples (McCandlish et al.), or None if the batches show no true gradient G.

    A batch of count n has E‖g‖² = ‖G‖² + tr Σ / n. So the batches' scatter about their mean g gives tr Σ, and ‖g‖² less
    its own share of noise gives ‖G‖². Both are unbiased, and only then are they divided.
    """
    batches = len(objective.batches)
    if batches < 2:
        return None
    mean_square = objective.space.dot(gradient.vector, gradient.vector)
    noise = max(0.0, gradient.squares - gradient.count * mean_square) / (batches - 1)
    signal = mean_square - noise / gradient.count
    return noise / signal * examples / gradient.count if signal > 0 else None
