"""Find the top two Hessian eigenvalues of a LoRA adapter with glassfit and three other libraries, and compare them.

All get the same model, batches and loss function, with plain attention. Each trial has batches and a seed of its own.
"""

import sys
import time
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import numpy as np
import pyhessian
import torch
from lightning import seed_everything
from pyhessian.utils import orthnormal
from scipy.sparse.linalg import eigsh
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from benchmarks.inputs import INSTRUCTIONS, find_public_file
from callbacks.lightning_host import contract_loss
from datamodules import InputError
from datamodules.sft import SFTDataModule
from datamodules.text.batches import TextBatch
from modules.backbone.source import DEFAULT_MODEL
from modules.curvature import CurvatureEstimator
from modules.curvature.plain_autograd import twice_differentiable
from modules.sft import SFT

TRAINING_STEPS = 10
LEAST_ERROR = 1e-5  # below this, float32's rounding decides
MOST_STEPS = 20  # that hessian-eigenthings is tried with


@dataclass(frozen=True)
class Search:
    """What one library's search for the eigenvalues cost, and what it returned."""

    seconds: float
    products: int
    eigenvalues: list[float]


@dataclass(frozen=True)
class Trial:
    """Each library's search on one draw of batches, by name, and the eigenvalues that they should have found."""

    searches: dict[str, Search]
    exact: list[float]

    def error(self, library: str) -> float:
        return _worst_relative_error(self.searches[library].eigenvalues, self.exact)

    def ratio(self, library: str) -> float:
        """Return the library's time divided by glassfit's."""
        return self.searches[library].seconds / self.searches["glassfit"].seconds


class LossAsModel(nn.Module):
    """Presents the loss as the other libraries expect a model: the input is a batch's index, and the output its loss.

    The outputs are scaled so that their mean over the batches is the mean loss per token.
    """

    def __init__(self, module: SFT, batches: list[TextBatch]) -> None:
        super().__init__()
        self.module = module
        self.batches = batches
        self.mean_tokens = fmean(len(batch.targets.tokens) for batch in batches)
        self.data = [(torch.full((1, 1), float(index)), torch.zeros(1, 1)) for index in range(len(batches))]

    def forward(self, index: Tensor) -> Tensor:
        return self.module.loss(self.batches[int(index)]).total.reshape(1, 1) / self.mean_tokens


class OutputAsLoss(nn.MSELoss):
    """The criterion for a `LossAsModel`, whose output is already the loss. It ignores the target."""

    def forward(self, output: Tensor, _: Tensor) -> Tensor:
        return output.sum()


def curvature(
    path: str | None = None,
    model: str = DEFAULT_MODEL,
    batches: int = 2,
    trials: int = 5,
    tolerance: float = 0.01,
    all_peers: bool = True,
) -> dict[str, Any]:
    """Compare the errors and times of searches for the top two Hessian eigenvalues of a rank-16 adapter.

    The adapter first takes ten training steps, since its Hessian is degenerate at the start. Each ratio is the median
    of the trials' ratios, and each error is the worst of the trials' errors.

    Args:
        path: A file of instructions. By default the preferences set under GLASSFIT_TEST_DATA.
        model: A hub id or a local folder.
        batches: How many batches of one row the loss is the mean of. With one, PyHessian keeps its graph too.
        trials: How many times to draw batches, each time with another seed.
        tolerance: The relative residual at which glassfit and curvlinops stop.
        all_peers: Run hessian-eigenthings and curvlinops as well as PyHessian.
    """
    if all_peers and not all(map(find_spec, ["hessian_eigenthings", "curvlinops"])):
        raise InputError("This benchmark needs its peers. See docs/performance.md for how to install them.")
    seed_everything(0, verbose=False)
    module = SFT(name=model)
    data = SFTDataModule(module.chat, path=path or find_public_file(INSTRUCTIONS))
    data.setup("validate")
    drawn = data.loss_batches(TRAINING_STEPS + trials * batches, 1)
    module.configure_model()
    _train(module, drawn[:TRAINING_STEPS])

    finished = []
    for seed in range(trials):
        start = TRAINING_STEPS + seed * batches
        loss_model = LossAsModel(module.eval(), drawn[start : start + batches])
        trial = _run_trial(loss_model, seed, tolerance, all_peers)
        print(f"trial {seed}: eigenvalues {trial.exact[0]:.5g} and {trial.exact[1]:.5g}")
        for library, search in trial.searches.items():
            cost = f"{search.seconds:.1f} s, {search.products} products"
            print(f"  {library}: {cost}, error {trial.error(library):.1e}", flush=True)
        finished.append(trial)
    return summarise(finished)


def summarise(trials: list[Trial]) -> dict[str, float]:
    """Return each library's worst error and its median ratio, and under `ratio` that of each trial's fastest peer.

    A ratio of summed times would be dominated by any one trial in which power iteration stalls.
    """
    errors = {}
    ratios = {}
    for library in trials[0].searches:
        worst_error = max(trial.error(library) for trial in trials)
        errors[f"{library}_error"] = float(f"{worst_error:.1e}")
        if library != "glassfit":
            ratios[f"{library}_ratio"] = round(median(trial.ratio(library) for trial in trials), 2)
    fastest = [min(trial.ratio(library) for library in trial.searches if library != "glassfit") for trial in trials]
    ratios["ratio"] = round(median(fastest), 2)
    return errors | ratios


def _train(module: SFT, batches: list[TextBatch]) -> None:
    optimizer = torch.optim.AdamW([weight for weight in module.parameters() if weight.requires_grad], 5e-4)
    for batch in batches:
        module.loss(batch).mean.backward()
        optimizer.step()
        optimizer.zero_grad()


def _run_trial(model: LossAsModel, seed: int, tolerance: float, with_all_peers: bool) -> Trial:
    """Run the searches. The exact values are glassfit's, from another start and at a tolerance of 0.0001."""
    exact = _search_with_glassfit(model, 1000 + seed, tolerance=1e-4).eigenvalues
    searches = {"glassfit": _search_with_glassfit(model, seed, tolerance=tolerance)}
    with twice_differentiable(model.module):
        searches["pyhessian"] = _search_with_pyhessian(model, seed)
        if with_all_peers:
            error = max(_worst_relative_error(searches["glassfit"].eigenvalues, exact), LEAST_ERROR)
            searches["eigenthings"] = _search_with_eigenthings(model, seed, exact, error)
            searches["curvlinops"] = _search_with_curvlinops(model, seed, tolerance)
    return Trial(searches, exact)


def _worst_relative_error(eigenvalues: list[float], exact: list[float]) -> float:
    return max(abs(estimate / truth - 1) for estimate, truth in zip(eigenvalues, exact, strict=True))


def _search_with_glassfit(model: LossAsModel, seed: int, **settings: Any) -> Search:
    estimator = CurvatureEstimator(smallest=False, **settings)
    began = time.perf_counter()
    with estimator.hessian(model.module, contract_loss, model.batches, len(model.batches)) as hessian:
        measurement = estimator.measure(hessian, seed=seed)
    return Search(time.perf_counter() - began, measurement.products, measurement.eigenpairs.largest)


def _search_with_pyhessian(model: LossAsModel, seed: int) -> Search:
    """Run PyHessian with its own defaults. It orthonormalises once for each product, which is how they are counted."""
    torch.manual_seed(seed)
    data = {"data": model.data[0]} if len(model.data) == 1 else {"dataloader": model.data}
    products = 0

    def count_and_orthonormalise(*arguments: Any) -> Any:
        nonlocal products
        products += 1
        return orthnormal(*arguments)

    counting = patch.object(sys.modules["pyhessian.hessian"], "orthnormal", count_and_orthonormalise)
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"), counting:  # it warns of its own backward pass
        eigenvalues, _ = pyhessian.hessian(model, OutputAsLoss(), cuda=False, **data).eigenvalues(top_n=2)
    seconds = time.perf_counter() - began
    model.zero_grad()
    return Search(seconds, products, eigenvalues)


def _search_with_eigenthings(model: LossAsModel, seed: int, exact: list[float], error: float) -> Search:
    """Run hessian-eigenthings, which takes a fixed number of steps.

    It is told the fewest steps that come within `error` of the exact values, which a user could not know. Where its own
    rounding keeps it further off, it need only come within twice its last error.
    """
    import hessian_eigenthings

    operator = hessian_eigenthings.HessianOperator(model, model.data, lambda model, pair: model(pair[0]).sum())
    start = torch.randn(operator.size, generator=torch.Generator().manual_seed(seed))
    long_run = hessian_eigenthings.lanczos_tridiagonal(operator, start, MOST_STEPS)
    errors = {}
    for steps in range(3, long_run.iterations + 1):
        tridiagonal = long_run.alphas[:steps].diag() + long_run.betas[: steps - 1].diag(-1)
        top_two = torch.linalg.eigvalsh(tridiagonal.double()).flip(0)[:2].tolist()
        errors[steps] = _worst_relative_error(top_two, exact)
    enough = max(error, 2 * errors[long_run.iterations])
    steps = min(steps for steps in errors if errors[steps] <= enough)
    began = time.perf_counter()
    eigenpairs = hessian_eigenthings.lanczos(operator, k=2, max_iter=steps, which="LA", seed=seed)
    return Search(time.perf_counter() - began, steps, sorted(eigenpairs.eigenvalues.tolist(), reverse=True))


def _search_with_curvlinops(model: LossAsModel, seed: int, tolerance: float) -> Search:
    """Run curvlinops under ARPACK, as its documentation does, at glassfit's tolerance.

    The basis is short, so that it can stop early. SiLU is unfused, since forward-mode products fail on the fused one.
    """
    from curvlinops import HessianLinearOperator

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    forward_passes = []
    began = time.perf_counter()
    hessian = HessianLinearOperator(model, OutputAsLoss(), weights, model.data, check_deterministic=False)
    operator = hessian.to_scipy()
    start = np.random.default_rng(seed).standard_normal(operator.shape[0], dtype=np.float32)
    unfused = patch("torch.nn.functional.silu", lambda inputs, inplace=False: inputs * inputs.sigmoid())
    with unfused, threadpool_limits(1, "blas"), model.register_forward_hook(lambda *_: forward_passes.append(1)):
        eigenvalues = eigsh(operator, 2, which="LA", v0=start, ncv=10, tol=tolerance, return_eigenvectors=False)
    products = len(forward_passes) // len(model.data)
    return Search(time.perf_counter() - began, products, sorted(eigenvalues.tolist(), reverse=True))
