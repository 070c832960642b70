"""One measurement of the Hessian's spectrum: its settings and its result."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from datamodules.errors import InputError, require_at_least, setting
from modules.curvature.by_block import Blocks, block_mask, sum_by_block
from modules.curvature.hessian import Hessian
from modules.curvature.lanczos import Eigenpairs, find_extremes, least_basis_size
from modules.curvature.objective import LossFunction, Objective
from modules.curvature.plain_autograd import differentiable, twice_differentiable
from modules.curvature.power import run_pyhessian
from modules.curvature.sampling import estimate_density, sample_trace
from modules.curvature.space import Space
from modules.curvature.stand_ins import runs_in_step, stand_ins, stays_sharded
from modules.ranks import failing_together, rank_and_count, whole_shape

BASIS_SIZE = 32
BASIS_BYTES = 5 * 10**9
HALVED_TOLERANCE = 1e-3  # the least that a basis in float16 can meet
BF16_TOLERANCE = 0.03  # rounding leaves residuals of about a third of this
Product = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Curvature:
    """The result of one measurement of the Hessian's spectrum."""

    eigenpairs: Eigenpairs
    products: int
    trace: tuple[float, float] | None  # with its standard error
    density: list[tuple[float, float]]  # (eigenvalue, share)
    by_block: dict[str, float]  # such as `block_0/share`

    def results(self) -> dict[str, float]:
        pairs = self.eigenpairs
        metrics = pairs.named() | {"residual": pairs.residual, "converged": pairs.converged, "products": self.products}
        metrics |= {"trace": self.trace[0], "trace_error": self.trace[1]} if self.trace else {}
        return {f"curvature/{name}": float(value) for name, value in (metrics | self.by_block).items()}


@dataclass
class CurvatureEstimator:
    """Finds the extreme eigenvalues of a loss's Hessian, and on request its trace and spectral density.

    Args:
        parameters: A regular expression, searched for in each parameter's name, frozen or not. By default, all that
            train.
        top: How many of the largest eigenvalues to find. With 0 a monitor takes no second derivative, and logs only
            the critical learning rate and the noise scale.
        smallest: Find the smallest too.
        tolerance: Stop at this relative residual, which bounds each eigenvalue's error.
        max_products: Stop here in any case, and say so.
        basis_size: The most Lanczos vectors to hold. By default 32, or as few as 10 to stay within 5 GB a rank.
            If 10 exceed that, they are held in float16, unless the tolerance is under 0.001.
        estimator: `pyhessian` is the annealing paper's power iteration. It finds the largest magnitudes, less exactly.
        trace_samples: Random vectors for Hutchinson's trace, at one product each. 0 for none.
        density_samples: Random vectors for the spectral density, at `density_steps` products each. 0 for none.
        density_steps: The density's resolution.
        dtype: `float32` widens narrower weights as they are read. `bfloat16` stops at a residual of 0.03.
        memory_gb: What a measurement may take on each rank. By default, what is free.
        block_eigenvalues: Also find the top eigenvalue of each block's own Hessian, by a search for each.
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
    block_eigenvalues: bool = False

    def __post_init__(self) -> None:
        require_at_least(0, "curvature", top=self.top, tolerance=self.tolerance, density_samples=self.density_samples)
        require_at_least(1, "curvature", max_products=self.max_products, density_steps=self.density_steps)
        require_at_least(2, "curvature", trace_samples=self.trace_samples or None)
        require_at_least(least_basis_size(self.top), "curvature", basis_size=self.basis_size)
        if self.estimator not in ("lanczos", "pyhessian") or self.dtype not in ("float32", "bfloat16"):
            raise InputError("The curvature's estimator is lanczos or pyhessian, and its dtype float32 or bfloat16.")
        if not self.top and (self.trace_samples or self.density_samples or self.block_eigenvalues):
            raise InputError(
                f"A trace, a density or a block's eigenvalue needs the Hessian. Raise {setting('curvature.top')}."
            )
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
    def objective(
        self, module: nn.Module, loss: LossFunction, batches: Sequence[Any], twice: bool = False
    ) -> Iterator[Objective]:
        """Yield the loss over `batches`, which are the same on all ranks. The module is as it was once this ends.

        With `twice`, it has a second derivative.
        """
        bf16 = self.dtype == "bfloat16"
        chosen = self.choose_weights(module)
        shapes = [whole_shape(weight) for weight in chosen.values()]
        in_step = runs_in_step(module)
        sliced = stays_sharded(module, chosen.values())
        with ExitStack() as stack:
            with failing_together():
                leaves = stack.enter_context(stand_ins(module, chosen, widen=not bf16))
                stack.enter_context(twice_differentiable(module) if twice else differentiable(module))
            space = Space(shapes, torch.promote_types(leaves[0].dtype, torch.float32))
            yield Objective(module, loss, leaves, space, batches, bf16, in_step, sliced)

    @contextmanager
    def hessian(
        self, module: nn.Module, loss: LossFunction, batches: Sequence[Any], graphs_to_keep: int = 0
    ) -> Iterator[Hessian]:
        """Yield the Hessian of `objective`."""
        with self.objective(module, loss, batches, twice=True) as objective:
            hessian = Hessian(objective, graphs_to_keep)
            try:
                yield hessian
            finally:
                hessian.release()

    def measure(self, hessian: Hessian, seed: int = 0, blocks: Blocks | None = None) -> Curvature:
        blocks = blocks or {}
        if self.estimator == "pyhessian":
            pairs = run_pyhessian(hessian, self.top, self._tolerance, seed)
        else:
            pairs = self._search(hessian.space, hessian, self.top, self.smallest, seed)
        by_block = sum_by_block(blocks, "share", hessian.space.dots_by_weight(pairs.vectors[0], pairs.vectors[0]))
        for name, places in blocks.items() if self.block_eigenvalues else ():
            product = partial(_masked_product, hessian, block_mask(hessian.space, places))
            block_pairs = self.find_top(hessian.space, product, seed=seed)
            by_block[f"{name}/lambda_max"] = block_pairs.largest[0]
            worst_residual = max(pairs.residual, block_pairs.residual)
            pairs = replace(pairs, residual=worst_residual, converged=pairs.converged and block_pairs.converged)
        trace = None
        if self.trace_samples:
            terms = sample_trace(hessian, self.trace_samples)
            totals = terms.sum(1)
            trace = float(totals.mean()), float(totals.std()) / self.trace_samples**0.5
            by_block |= sum_by_block(blocks, "trace", terms.mean(0))
        density = estimate_density(hessian, self.density_samples, self.density_steps)
        return Curvature(pairs, hessian.products, trace, density, by_block)

    def find_top(self, space: Space, product: Product, seed: int = 0) -> Eigenpairs:
        """Find the top eigenvalue of another symmetric operator, with these settings."""
        return self._search(space, product, 1, False, seed)

    def basis_rows(self, vector_bytes: int) -> int:
        """Return how many Lanczos vectors a search holds."""
        affordable = min(BASIS_SIZE, BASIS_BYTES * rank_and_count()[1] // vector_bytes)
        return self.basis_size or max(least_basis_size(self.top), affordable)

    def halves_basis(self, vector_bytes: int) -> bool:
        """Return whether those vectors are held in float16."""
        least_bytes = least_basis_size(self.top) * vector_bytes // rank_and_count()[1]
        return least_bytes > BASIS_BYTES and self._tolerance >= HALVED_TOLERANCE

    def basis_bytes(self, vector_bytes: int, rows: int) -> int:
        """Return what so many of them take on each rank."""
        return rows * vector_bytes // (2 if self.halves_basis(vector_bytes) else 1) // rank_and_count()[1]

    @property
    def _tolerance(self) -> float:
        return max(self.tolerance, BF16_TOLERANCE) if self.dtype == "bfloat16" else self.tolerance

    def _search(self, space: Space, product: Product, top: int, smallest: bool, seed: int) -> Eigenpairs:
        vector_bytes = space.size * space.dtype.itemsize
        return find_extremes(
            product,
            space,
            top=top,
            smallest=smallest,
            tolerance=self._tolerance,
            max_products=self.max_products,
            basis_size=self.basis_rows(vector_bytes),
            halved=self.halves_basis(vector_bytes),
            seed=seed,
        )


def _masked_product(hessian: Hessian, mask: Tensor, vector: Tensor) -> Tensor:
    return hessian(vector * mask).mul_(mask)
