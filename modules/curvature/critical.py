"""What gradients and losses alone tell: the critical learning rate (arXiv 2601.16979), and the gradient's noise."""

import math

from scipy.optimize import brentq
from torch import Tensor

from modules.curvature.objective import Gradient, Objective

BRACKET_WIDTH = 0.15  # relative. Interpolating across it leaves an error of under 1%
# What the slope promises at the first rate that is tried, as a share of the loss. It is far above rounding.
FIRST_FALL = 0.01
BF16_FIRST_FALL = 0.1
MOST_BRACKETS = 12
_OVERFLOW = 1e6  # stands for the rise of a loss that is no longer finite


def find_critical_lr(objective: Objective, gradient: Gradient, update: Tensor, least_start: float) -> float | None:
    """Return the rate η at which the loss at `weights + η * update` first comes back up to its present value.

    It is 0 if the update points uphill, and None if the loss stays down. The search multiplies or divides a rate until
    it has passed η. Between the last two it finds the root of rise / rate, which on a quadratic is a line.

    It starts low, and not from the last answer: past a ridge the loss can fall again, and the search would stay out
    there. A loss near 0 gives no scale, so it starts no lower than `least_start`, such as the training's rate.
    """
    slope = objective.space.dot(gradient.vector, update)
    if slope >= 0:
        return 0.0 if slope else None

    tried: dict[float, float] = {}

    def rise_per_rate(rate: float) -> float:
        if rate not in tried:
            with objective.shifted(update, rate):
                loss = objective.mean_loss()
            tried[rate] = (loss - gradient.loss if math.isfinite(loss) else _OVERFLOW) / rate
        return tried[rate]

    first_fall = BF16_FIRST_FALL if objective.bf16 else FIRST_FALL
    rate = max(least_start, first_fall * abs(gradient.loss / slope))
    rises = rise_per_rate(rate) > 0
    for _ in range(MOST_BRACKETS):
        factor = _bracket_factor(1 - rise_per_rate(rate) / slope)
        further = rate / factor if rises else rate * factor
        if (rise_per_rate(further) > 0) != rises:
            near_root = brentq(rise_per_rate, rate, further, xtol=1e-300, rtol=BRACKET_WIDTH)
            return _interpolate_root(tried, near_root)
        rate = further
    return None


def _interpolate_root(values: dict[float, float], near: float) -> float:
    """Return the root of the line from the point at `near` to the nearest one of the other sign."""
    across = [point for point, value in values.items() if (value > 0) != (values[near] > 0)]
    other = min(across, key=lambda point: abs(point - near))
    return near - values[near] * (other - near) / (values[other] - values[near])


def _bracket_factor(rate_over_root: float) -> float:
    """Return a factor from 2 to 8 that would take a rate just past the root, if the loss were a parabola."""
    if rate_over_root <= 0:  # the loss curves down, and no parabola comes back up
        return 4
    distance = max(rate_over_root, 1 / rate_over_root)
    return min(max(1.2 * distance, 2), 8)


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
