"""Measuring one model's curvature again and again as its weights change, with no trainer."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn
from torch import Tensor, nn

from datamodules.errors import InputError, setting
from modules.curvature.by_block import group_by_block
from modules.curvature.critical import estimate_noise_scale, find_critical_lr
from modules.curvature.hessian import Hessian
from modules.curvature.measurement import Curvature, CurvatureEstimator
from modules.curvature.memory import Memory
from modules.curvature.objective import Gradient, LossFunction, Objective
from modules.curvature.planning import plan_measurement
from modules.curvature.stability import Preconditioner, read_preconditioner
from modules.curvature.updates import NoUpdate, next_update
from modules.lightning_internals import infer_batch_size
from modules.optimizer_state import TrainedWeight, find_trained_weights, peak_rate


@dataclass(frozen=True)
class Sample:
    """The batches on which a measurement is made. They are the same on all ranks, and on the model's device.

    Attributes:
        batches: Those of the loss.
        reference: Those of a second data set, for the rate at which an update on `batches` would raise their loss.
        examples: How many `batches` hold. By default, the lengths of their first tensors.
    """

    batches: Sequence[Any]
    reference: Sequence[Any] = ()
    examples: int | None = None


class CurvatureTracker:
    """Measures the curvature of a module's loss, and checks the module only the first time.

    Args:
        loss: `loss(module, batch)` returns the mean loss on a batch, or a `Loss`.
        estimator: How to measure the Hessian. By default, Lanczos finds the top two eigenvalues and the smallest.
        preconditioned: Whether to search for the top eigenvalue under the optimiser's preconditioner too.

    Attributes:
        memory: What a measurement needs, once `prepare` has run.
        latest: The Hessian's spectrum at the last measurement, unless that failed.
    """

    def __init__(
        self, loss: LossFunction, estimator: CurvatureEstimator | None = None, preconditioned: bool = True
    ) -> None:
        require_loss_function(loss)
        self.loss = loss
        self.estimator = estimator or CurvatureEstimator()
        self.preconditioned = preconditioned
        self.memory = Memory()
        self.latest: Curvature | None = None
        self._graphs_to_keep: int | None = None

    def check_reference(self, module: nn.Module, reference: Sequence[Any]) -> None:
        """Raise whatever the loss would on a second data set."""
        with self.estimator.objective(module, self.loss, reference) as objective:
            objective.mean_loss()

    def prepare(self, module: nn.Module, batches: Sequence[Any], ranks_on_node: int = 1, reserved: int = 0) -> None:
        """Refuse a measurement that cannot fit beside `reserved` bytes, or a model whose products are wrong."""
        self.memory, self._graphs_to_keep = plan_measurement(
            self.estimator, module, self.loss, batches, ranks_on_node, reserved
        )
        self.latest = None

    def measure(
        self,
        module: nn.Module,
        sample: Sample,
        optimizers: Sequence[Any] = (),
        max_grad_norm: float | None = None,
        seed: int = 0,
    ) -> dict[str, float]:
        """Return the metrics under `curvature/`, and leave the module and the optimisers as they were.

        All ranks call this together. The first call also prepares, unless that has been done. A gradient or a product
        that is not finite raises `FloatingPointError`.
        """
        if self._graphs_to_keep is None:
            self.prepare(module, sample.batches)
        estimator = self.estimator
        self.latest = None
        measured = estimator.choose_weights(module).values()
        trained = find_trained_weights(optimizers, measured)
        blocks = group_by_block(module, measured)
        with estimator.objective(module, self.loss, sample.batches) as objective:
            gradient = objective.gradient()
            metrics = _measure_first_order(objective, gradient, sample, trained, max_grad_norm)
        if estimator.top:
            with estimator.hessian(module, self.loss, sample.batches, self._graphs_to_keep or 0) as hessian:
                self.latest = estimator.measure(hessian, seed, blocks)
                if self.preconditioned and (
                    preconditioner := read_preconditioner(trained, hessian.space, gradient.vector)
                ):
                    metrics |= self._measure_edge(hessian, preconditioner, seed)
                metrics["products"] = float(hessian.products)
        spectrum = self.latest.results() if self.latest else {}
        results = spectrum | {f"curvature/{name}": value for name, value in metrics.items()}
        if not results.get("curvature/converged", True) and estimator.estimator == "lanczos":
            residual = max(value for key, value in results.items() if key.endswith("/residual"))
            rank_zero_warn(
                f"The curvature has not converged: its residual is {residual:.2g}. "
                f"Raise {setting('curvature.max_products')} or {setting('curvature.tolerance')}."
            )
        return results

    def _measure_edge(self, hessian: Hessian, preconditioner: Preconditioner, seed: int) -> dict[str, float]:
        product = partial(preconditioner.multiply, hessian)
        pairs = self.estimator.find_top(hessian.space, product, seed)
        unconverged = {} if pairs.converged else {"converged": 0.0}
        return unconverged | {
            "preconditioned/lambda_max": pairs.largest[0],
            "preconditioned/residual": pairs.residual,
            "edge": pairs.largest[0] * preconditioner.rate_over_threshold,
        }


def require_loss_function(loss: object) -> None:
    """Refuse a criterion, which takes outputs and targets, in place of a function of the module and a batch."""
    if isinstance(loss, nn.Module):
        raise InputError("The loss takes the module and a batch, as in lambda m, b: criterion(m(b[0]), b[1]).")


def _measure_first_order(
    objective: Objective,
    gradient: Gradient,
    sample: Sample,
    trained: Sequence[TrainedWeight | None],
    max_grad_norm: float | None,
) -> dict[str, float]:
    """Return the losses, the noise scale and the critical learning rates."""
    norm = objective.space.length(gradient.vector)
    if not math.isfinite(norm + gradient.loss):
        raise FloatingPointError("the loss or its gradient is not finite")
    searches = {"": (objective, gradient)}
    if sample.reference:
        reference = replace(objective, batches=sample.reference)
        searches["reference/"] = (reference, reference.gradient())
    metrics = {f"{prefix}loss": at_start.loss for prefix, (_, at_start) in searches.items()}
    examples = sample.examples or sum(map(infer_batch_size, sample.batches))
    if (noise_scale := estimate_noise_scale(objective, gradient, examples)) is not None:
        metrics["noise_scale"] = noise_scale
    if not any(trained):
        return metrics

    clipped = gradient.vector * (max_grad_norm / norm) if max_grad_norm and norm > max_grad_norm else gradient.vector
    try:
        update = next_update(objective, trained, clipped)
    except NoUpdate as error:
        warnings.warn(f"There is no critical learning rate: {error}.", stacklevel=1)
        return metrics
    for prefix, (searched, at_start) in searches.items():
        if (rate := find_critical_lr(searched, at_start, update, peak_rate(trained))) is not None:
            metrics[f"{prefix}critical_lr"] = rate
            metrics |= {f"{prefix}critical_sharpness": 2 / rate} if rate else {}
    return metrics


def measure_curvature(
    model: nn.Module,
    loss: LossFunction,
    batches: Iterable[Any],
    optimizer: Any = None,
    *,
    reference: Iterable[Any] = (),
    max_grad_norm: float | None = None,
    preconditioned: bool = True,
    **settings: Any,
) -> dict[str, float]:
    """Return the keys that `HessianMonitor` logs, for a training loop of your own. It leaves no trace.

    Args:
        model: Any module.
        loss: `loss(model, batch)` returns the mean loss on a batch.
        batches: A few batches, the same on all ranks, which call this together.
        optimizer: One, or a list. With it come `edge` and `critical_lr`.
        reference: Batches of a second data set, for `reference/critical_lr`.
        max_grad_norm: The norm to which the loop clips its gradients.
        preconditioned: Whether to search for `edge`.
        settings: Those of `CurvatureEstimator`.
    """
    if isinstance(batches, Mapping | Tensor):
        raise InputError("`batches` is a list of batches. Put a single one in brackets.")
    optimizers = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    estimator = CurvatureEstimator(**settings)
    measured = estimator.choose_weights(model).values()
    if optimizer is not None and not any(find_trained_weights(optimizers, measured)):
        raise InputError("The optimiser holds none of the measured weights. Is it another model's?")
    device = next(iter(measured)).device
    sample = Sample(*(move_data_to_device(list(given), device) for given in (batches, reference)))
    if not sample.batches:
        raise InputError("There are no batches to measure curvature on.")
    tracker = CurvatureTracker(loss, estimator, preconditioned)
    with torch.inference_mode(False):
        return tracker.measure(model, sample, optimizers, max_grad_norm)
