"""The loss on the plane of the top two eigenvectors."""

from dataclasses import dataclass
from itertools import product

import torch

from datamodules.errors import InputError, require_at_least, setting
from modules.curvature.lanczos import Eigenpairs
from modules.curvature.objective import Objective


@dataclass
class Grid:
    """The grid of points at which the loss landscape is measured.

    Args:
        points: An odd number along each side. 0 for no landscape.
        radius: How far to go in weight space. By default as far as the top eigenvalue alone adds 0.5 to the loss.
    """

    points: int = 7
    radius: float | None = None

    def __post_init__(self) -> None:
        require_at_least(1e-12, "landscape", radius=self.radius)
        if self.points and (self.points < 3 or self.points % 2 == 0):
            raise InputError(f"{setting('landscape.points')} must be 0, or odd and at least 3, not {self.points}.")


@dataclass(frozen=True)
class Landscape:
    """The loss on a grid in the plane of the top two eigenvectors."""

    offsets: list[float]  # along either unit eigenvector
    losses: list[list[float]]  # [first, second]


def survey_landscape(objective: Objective, pairs: Eigenpairs, grid: Grid) -> Landscape:
    """Measure the loss at each point of a grid, in the plane of the top two eigenvectors."""
    radius = grid.radius or (abs(pairs.largest[0]) or 1) ** -0.5
    offsets = [radius * step / (grid.points // 2) for step in range(-(grid.points // 2), grid.points // 2 + 1)]
    losses = []
    plane = pairs.vectors[:2].T
    shift = plane.new_empty(len(plane))
    for point in product(offsets, repeat=2):
        with objective.shifted(torch.mv(plane, plane.new_tensor(point), out=shift)):
            losses.append(objective.mean_loss())
    return Landscape(offsets, [losses[start : start + grid.points] for start in range(0, len(losses), grid.points)])
