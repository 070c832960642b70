"""What gradients and losses alone tell: the critical learning rate (arXiv 2601.16979), and the gradient's noise."""

import math
from functools import cache

from scipy.optimize import brentq
from torch import Tensor

from modules.curvature.objective import Gradient, Objective

RATE_TOLERANCE = 0.01
FIRST_FALL = 0.1  # of the loss: what the slope promises at the first rate that is tried, which is far above rounding
MOST_BRACKETS = 12
_OVERFLOW = 1e6  # stands for the rise of a loss that is no longer finite


def find_critical_lr(objective: Objective, gradient: Gradient, update: Tensor, least_start: float) -> float | None:
    """Return the rate η at which the loss at `weights + η * update` first comes back up to its present value.

    It is 0 if the update points uphill, and None if the loss stays down. The search doubles or halves a rate until it
    has passed η. Between the last two it finds the root of rise / rate, which on a quadratic is a line.

    It does not start from the last answer: past a ridge the loss can fall again, and the search would stay out there.
    """
    slope = objective.space.dot(gradient.vector, update)
    if slope >= 0:
        return 0.0 if slope else None

    @cache
    def rise_per_rate(rate: float) -> float:
        with objective.shifted(update, rate):
            loss = objective.mean_loss()
        return (loss - gradient.loss if math.isfinite(loss) else _OVERFLOW) / rate

    rate = max(least_start, FIRST_FALL * abs(gradient.loss / slope))
    rises = rise_per_rate(rate) > 0
    for _ in range(MOST_BRACKETS):
        bend = 1 - rise_per_rate(rate) / slope  # on a quadratic, this rate over η
        factor = 2 if 1 / 4 < bend < 4 else 4
        further = rate / factor if rises else rate * factor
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
