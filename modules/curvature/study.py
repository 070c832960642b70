"""One model's curvature in full: eigenvalues with their intervals over batches, and the landscape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from modules.curvature.by_block import Blocks
from modules.curvature.critical import find_critical_lr
from modules.curvature.hessian import Hessian
from modules.curvature.lanczos import Eigenpairs
from modules.curvature.landscape import Grid, Landscape, survey_landscape
from modules.curvature.measurement import Curvature, CurvatureEstimator
from modules.curvature.objective import Objective
from modules.evaluation.means import interval_keys


@dataclass(frozen=True)
class Study:
    """A model's curvature, with each batch's part in it and the loss landscape."""

    curvature: Curvature
    by_batch: dict[str, list[tuple[float, int]]]  # for each eigenvalue, each batch's vᵀ H_b v and count
    loss: float
    landscape: Landscape | None
    critical_lr: float | None  # of a step of plain gradient descent

    def results(self) -> dict[str, float]:
        """Return the metrics with their intervals.

        An eigenvalue is the weighted mean of the batches' curvatures along its vector, which gives its interval.
        """
        results = self.curvature.results() | {"curvature/loss": self.loss}
        if self.critical_lr:
            results["curvature/critical_lr"] = self.critical_lr
            results["curvature/critical_sharpness"] = 2 / self.critical_lr
        for name, batches in self.by_batch.items():
            results |= interval_keys(f"curvature/{name}", batches)
        return results

    def minus(self, other: "Study") -> dict[str, float]:
        """Return each eigenvalue less that of a study on the same batches, with the interval of paired differences."""
        differences = {}
        for name, batches in self.by_batch.items():
            paired = [
                (own - theirs, count) for (own, count), (theirs, _) in zip(batches, other.by_batch[name], strict=True)
            ]
            differences[name] = self.curvature.eigenpairs.named()[name] - other.curvature.eigenpairs.named()[name]
            differences |= interval_keys(name, paired)
        return differences


def study_curvature(
    estimator: CurvatureEstimator, hessian: Hessian, batches: Sequence[Any], grid: Grid, seed: int, blocks: Blocks
) -> Study:
    """Measure the eigenvalues, each batch's curvature along their vectors, the landscape and the critical rate.

    It runs in a single process. `batches` hold the Hessian's rows, which it may have in fewer batches.
    """
    curvature = estimator.measure(hessian, seed=seed, blocks=blocks)
    hessian.release()
    objective = hessian.objective
    pairs = curvature.eigenpairs
    by_vector = zip(*(_along(replace(objective, batches=[batch]), pairs) for batch in batches), strict=True)
    by_batch = dict(zip(pairs.named(), map(list, by_vector), strict=True))
    landscape = survey_landscape(objective, pairs, grid) if grid.points and len(pairs.largest) > 1 else None
    gradient = objective.gradient()
    critical_lr = None
    if not objective.bf16 and pairs.largest[0] > 0:  # bf16 would round the search's steps away
        critical_lr = find_critical_lr(objective, gradient, -gradient.vector, 1 / pairs.largest[0])
    return Study(curvature, by_batch, gradient.loss, landscape, critical_lr)


def _along(one_batch: Objective, pairs: Eigenpairs) -> list[tuple[float, int]]:
    """Return, for each eigenvector v, vᵀ H v of one batch's loss, and that batch's count."""
    count = one_batch.loss(0).count
    hessian = Hessian(one_batch, graphs_to_keep=1)
    return [(one_batch.space.dot(hessian(vector), vector), count) for vector in pairs.vectors]
