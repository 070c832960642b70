"""One measurement of curvature: its settings, its memory and its result."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from datamodules.errors import InputError, require_at_least, setting
from modules.curvature.hessian import Hessian, LossFunction, twice_differentiable
from modules.curvature.lanczos import Eigenpairs, find_extremes, least_basis_size
from modules.curvature.memory import (
    WORKING_VECTORS,
    Memory,
    copied_bytes,
    count_parameters,
    free_bytes,
    graph_bytes,
    in_units,
)
from modules.curvature.power import run_pyhessian
from modules.curvature.sampling import estimate_density, estimate_trace
from modules.curvature.verification import verify_products
from modules.isolation import stand_ins
from modules.ranks import failing_together, gather_in_order, rank_and_count

BASIS_SIZE = 32
BASIS_BYTES = 5 * 10**9
BF16_TOLERANCE = 0.03  # rounding leaves residuals of about a third of this


@dataclass(frozen=True)
class Curvature:
    """The result of one measurement of the Hessian's spectrum."""

    eigenpairs: Eigenpairs
    products: int
    trace: tuple[float, float] | None  # with its standard error
    density: list[tuple[float, float]]  # (eigenvalue, share)

    def results(self) -> dict[str, float]:
        pairs = self.eigenpairs
        metrics = pairs.named() | {"residual": pairs.residual, "converged": pairs.converged, "products": self.products}
        metrics |= {"trace": self.trace[0], "trace_error": self.trace[1]} if self.trace else {}
        return {f"curvature/{name}": float(value) for name, value in metrics.items()}


@dataclass
class CurvatureEstimator:
    """Finds the extreme eigenvalues of a loss's Hessian, and on request its trace and spectral density.

    Args:
        parameters: A regular expression, searched for in each parameter's name, frozen or not. By default, all that
            train.
        top: How many of the largest eigenvalues to find.
        smallest: Find the smallest too.
        tolerance: Stop at this relative residual, which bounds each eigenvalue's error.
        max_products: Stop here in any case, and say so.
        basis_size: The most Lanczos vectors to hold. By default 32, or as few as 10 to stay within 5 GB a rank.
        estimator: `pyhessian` is the annealing paper's power iteration. It finds the largest magnitudes, less exactly.
        trace_samples: Random vectors for Hutchinson's trace, at one product each. 0 for none.
        density_samples: Random vectors for the spectral density, at `density_steps` products each. 0 for none.
        density_steps: The density's resolution.
        dtype: `float32` copies narrower weights. `bfloat16` copies none, and stops at a residual of 0.03.
        memory_gb: What a measurement may take on each rank. By default, what is free.
    """

    parameters: str | None = None
    top: int = 2
    smallest: bool = True
    tolerance: float = 1e-3
    max_products: int = 200
    basis_size: int | None = None
    estimator: Literal["lanczos", "pyhessian"] = "lanczos"
    trace_samples: int = 0
    density_samples: int = 0
    density_steps: int = 32
    dtype: Literal["float32", "bfloat16"] = "float32"
    memory_gb: float | None = None

    def __post_init__(self) -> None:
        require_at_least(0, "curvature", tolerance=self.tolerance, density_samples=self.density_samples)
        require_at_least(1, "curvature", top=self.top, max_products=self.max_products, density_steps=self.density_steps)
        require_at_least(2, "curvature", trace_samples=self.trace_samples or None)
        require_at_least(least_basis_size(self.top), "curvature", basis_size=self.basis_size)
        if self.estimator not in ("lanczos", "pyhessian") or self.dtype not in ("float32", "bfloat16"):
            raise InputError("The curvature's estimator is lanczos or pyhessian, and its dtype float32 or bfloat16.")
        try:
            re.compile(self.parameters or "")
        except re.error as error:
            raise InputError(f"{setting('curvature.parameters')} is not a regular expression: {error}.") from error

    def choose_weights(self, module: nn.Module) -> dict[str, nn.Parameter]:
        floats = {name: weight for name, weight in module.named_parameters() if weight.is_floating_point()}
        chosen = {
            name: weight
            for name, weight in floats.items()
            if (re.search(self.parameters, name) if self.parameters else weight.requires_grad)
        }
        if not chosen:
            fault = f"matches {self.parameters!r}" if self.parameters else "trains"
            raise InputError(
                f"No parameter {fault}. Give {setting('curvature.parameters')} part of a name like {max(floats)}."
            )
        return chosen

    @contextmanager
    def hessian(
        self, module: nn.Module, loss: LossFunction, batches: Sequence[Any], graphs_to_keep: int = 0
    ) -> Iterator[Hessian]:
        """Yield the Hessian over this rank's `batches` and those of the others.

        The module is as it was once this ends.
        """
        bf16 = self.dtype == "bfloat16"
        with ExitStack() as stack:
            with failing_together():
                weights = stack.enter_context(stand_ins(module, self.choose_weights(module), widen=not bf16))
                stack.enter_context(twice_differentiable(module))
                hessian = Hessian(module, loss, weights, batches, bf16)
            hessian.graphs_to_keep = graphs_to_keep
            try:
                yield hessian
            finally:
                hessian.release()

    def plan(
        self, module: nn.Module, loss: LossFunction, batches: Sequence[Any], ranks_on_node: int = 1, reserved: int = 0
    ) -> tuple[Memory, int]:
        """Refuse what cannot fit beside `reserved` bytes, and a model whose products are wrong.

        Returns the need, and how many graphs may be kept.
        """
        weights = list(self.choose_weights(module).values())
        device = weights[0].device
        vector = sum(map(count_parameters, weights)) * max(4, weights[0].itemsize)
        rows = self._basis_size(vector) + self.top + self.smallest  # the eigenvectors are kept, for the next start
        basis = rows * vector // rank_and_count()[1]
        need = Memory(copied_bytes(module, self.dtype == "float32"), WORKING_VECTORS * vector, basis)
        room = free_bytes(device, ranks_on_node) - reserved if self.memory_gb is None else int(self.memory_gb * 1e9)
        host = free_bytes(torch.device("cpu"), ranks_on_node) if self.memory_gb is None else math.inf
        self._require_room(need, device, room, host, vector)
        with self.hessian(module, loss, batches) as hessian, failing_together():
            need = replace(need, graph=max((graph_bytes(hessian, index) for index in range(len(batches))), default=0))
            if hessian.reaches(weights):
                raise InputError(
                    "The curvature's loss reaches a weight through a stored reference, such as a list, and would miss "
                    "its curvature. Take weights from the module when the loss runs, as with module.parameters()."
                )
        self._require_room(need, device, room, host, vector)
        with self.hessian(module, loss, batches[:1], graphs_to_keep=1) as hessian:
            verify_products(hessian)
        spare_graphs = (room - need.on(device)) // 2 // max(1, need.graph)
        return need, len(batches) if spare_graphs >= len(batches) - 1 else spare_graphs

    def measure(self, hessian: Hessian, guesses: Tensor | None = None, seed: int = 0) -> Curvature:
        tolerance = max(self.tolerance, BF16_TOLERANCE * hessian.bf16)
        if self.estimator == "pyhessian":
            pairs = run_pyhessian(hessian, self.top, tolerance, seed)
        else:
            pairs = find_extremes(
                hessian,
                hessian.size,
                top=self.top,
                smallest=self.smallest,
                tolerance=tolerance,
                max_products=self.max_products,
                basis_size=self._basis_size(hessian.size * hessian.dtype.itemsize),
                dtype=hessian.dtype,
                guesses=guesses,
                seed=seed,
            )
        trace = estimate_trace(hessian, self.trace_samples) if self.trace_samples else None
        density = estimate_density(hessian, self.density_samples, self.density_steps)
        return Curvature(pairs, hessian.products, trace, density)

    def _basis_size(self, vector: int) -> int:
        affordable = min(BASIS_SIZE, BASIS_BYTES * rank_and_count()[1] // vector)
        return self.basis_size or max(least_basis_size(self.top), affordable)

    def _require_room(self, need: Memory, device: torch.device, room: int, host: float, vector: int) -> None:
        """Refuse a measurement that does not fit, naming settings with which it would. All ranks raise together."""
        refusals = []
        if (short := max(need.on(device) - room, need.basis - host)) > 0:
            fewest = least_basis_size(self.top)
            ranks = rank_and_count()[1]
            savings = {
                setting("curvature.basis_size", fewest): (self._basis_size(vector) - fewest) * vector // ranks
                if device.type == "cpu" or need.basis > host
                else 0,
                setting("curvature.dtype", "bfloat16"): need.copy // 2 if self.dtype == "float32" else 0,
                f"{setting('curvature.parameters')} with fewer of them": 0.99 * (need.vectors + need.basis),
                f"{setting('curvature.batch_size')} with fewer or shorter examples": 0.9 * need.graph,
            }
            enough = [setting for setting, saving in savings.items() if saving >= short]
            advice = (
                " or ".join(enough[:2])
                or f"{setting('curvature.every_n_steps', 0)}, and measure the export on a larger machine"
            )
            limit = "is free" if self.memory_gb is None else setting("curvature.memory_gb")
            refusals.append(
                f"Measuring curvature needs {'' if need.graph else 'at least '}{need}, which is {in_units(short)} "
                f"more than {limit}. Pass {advice}."
            )
        if refusals := gather_in_order([refusals]):
            raise InputError(refusals[0])
