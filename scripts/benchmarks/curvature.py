"""The top two Hessian eigenvalues of a LoRA adapter, by glassfit and by three other libraries.

All get the same model, batches and loss function, with plain attention. Each trial has batches and a seed of its own.
"""

import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from importlib.util import find_spec
from statistics import fmean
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

from benchmarks import public_file
from callbacks.curvature import contract_loss
from datamodules import InputError
from datamodules.sft import SFTDataModule
from datamodules.text.batches import TextBatch
from modules.backbone.source import DEFAULT_MODEL
from modules.curvature import Gauge
from modules.curvature.hessian import twice_differentiable
from modules.sft import SFT

TRAINING_STEPS = 10
Trial = tuple[float, int, list[float]]  # seconds, products, eigenvalues


class OnBatches(nn.Module):
    """The loss in the shape of a model whose input is a batch's number. Its mean over them is the mean over tokens."""

    def __init__(self, module: SFT, batches: list[TextBatch]) -> None:
        super().__init__()
        self.module, self.batches = module, batches
        self.tokens = fmean(len(batch.targets.tokens) for batch in batches)
        self.data = [(torch.full((1, 1), float(n)), torch.zeros(1, 1)) for n in range(len(batches))]

    def forward(self, number: Tensor) -> Tensor:
        return self.module.loss(self.batches[int(number)]).total.reshape(1, 1) / self.tokens


class Identity(nn.MSELoss):
    def forward(self, output: Tensor, _: Tensor) -> Tensor:
        return output.sum()


def curvature(
    path: str | None = None, model: str = DEFAULT_MODEL, batches: int = 2, trials: int = 3, peer_trials: int = 1
) -> dict[str, Any]:
    """Time the top two eigenvalues in a rank-16 adapter that has taken ten steps. At its start it is degenerate.

    Args:
        path: A file of instructions. By default the preferences set under GLASSFIT_TEST_DATA or ../shared/data.
        model: The model.
        batches: How many the loss is the mean of, with a row each. With one, PyHessian keeps its graph too.
        trials: How many draws of batches, each with a seed of its own.
        peer_trials: How many of those hessian-eigenthings and curvlinops take part in.
    """
    if peer_trials and not all(map(find_spec, ["hessian_eigenthings", "curvlinops"])):
        raise InputError("This benchmark needs its peers. See docs/performance.md for how to install them.")
    seed_everything(0, verbose=False)
    module = SFT(name=model)
    data = SFTDataModule(module.chat, path=path or public_file("preferences/instruction-data-with-preference.json"))
    data.setup("validate")
    drawn = data.loss_batches(TRAINING_STEPS + trials * batches, 1)
    module.configure_model()
    optimizer = torch.optim.AdamW([weight for weight in module.parameters() if weight.requires_grad], 5e-4)
    for batch in drawn[:TRAINING_STEPS]:
        module.loss(batch).mean.backward()
        optimizer.step()
        optimizer.zero_grad()

    found = defaultdict(list)
    for seed in range(trials):
        wrapped = OnBatches(module.eval(), drawn[TRAINING_STEPS + seed * batches :][:batches])
        exact = _ours(wrapped, 1000 + seed, tolerance=1e-4)[2]

        def error(values: list[float], exact: list[float] = exact) -> float:
            return max(abs(value / truth - 1) for value, truth in zip(values, exact, strict=True))

        runs = {"glassfit": _ours(wrapped, seed)}
        with twice_differentiable(module):
            runs["pyhessian"] = _pyhessian(wrapped, seed)
            if seed < peer_trials:
                runs["eigenthings"] = _eigenthings(wrapped, seed, lambda values: error(values) <= Gauge.tolerance)
                runs["curvlinops"] = _curvlinops(wrapped, seed)
        print(f"trial {seed}: eigenvalues {exact[0]:.5g} and {exact[1]:.5g}")
        for name, (seconds, products, values) in runs.items():
            found[name].append((seconds, error(values)))
            print(f"  {name}: {seconds:.1f} s, {products} products, error {error(values):.1e}", flush=True)

    figures = {f"{name}_error": float(f"{max(error for _, error in own):.1e}") for name, own in found.items()}
    for name in [*found.keys() - {"glassfit", "pyhessian"}, "pyhessian"]:
        theirs, ours = (sum(seconds for seconds, _ in found[each][: len(found[name])]) for each in (name, "glassfit"))
        figures["ratio" if name == "pyhessian" else f"{name}_ratio"] = round(theirs / ours, 2)
    return figures


def _ours(model: OnBatches, seed: int, **settings: Any) -> Trial:
    gauge, began = Gauge(smallest=False, **settings), time.perf_counter()
    with gauge.hessian(model.module, contract_loss, model.batches, len(model.batches)) as hessian:
        found = gauge.measure(hessian, seed=seed)
    return time.perf_counter() - began, found.products, found.eigenpairs.largest


def _pyhessian(model: OnBatches, seed: int) -> Trial:
    """With its own defaults. It orthonormalises once for each product, which counts them."""
    torch.manual_seed(seed)
    data = {"data": model.data[0]} if len(model.data) == 1 else {"dataloader": model.data}
    calls, began = [], time.perf_counter()
    counting = patch.object(
        sys.modules["pyhessian.hessian"], "orthnormal", lambda *a: calls.append(1) or orthnormal(*a)
    )
    with warnings.catch_warnings(action="ignore"), counting:  # it warns of its own backward pass
        values, _ = pyhessian.hessian(model, Identity(), cuda=False, **data).eigenvalues(top_n=2)
    seconds = time.perf_counter() - began
    model.zero_grad()
    return seconds, len(calls), values


def _eigenthings(model: OnBatches, seed: int, good_enough: Callable[[list[float]], bool]) -> Trial:
    """It runs a fixed number of steps. It is told the fewest that meet our tolerance, which no user could know."""
    import hessian_eigenthings as peer

    operator = peer.HessianOperator(model, model.data, lambda model, pair: model(pair[0]).sum())
    start = torch.randn(operator.size, generator=torch.Generator().manual_seed(seed))
    long = peer.lanczos_tridiagonal(operator, start, 20)
    for steps in range(3, long.iterations + 1):
        matrix = long.alphas[:steps].diag() + long.betas[: steps - 1].diag(-1)
        if good_enough(torch.linalg.eigvalsh(matrix.double()).flip(0)[:2].tolist()):
            break
    began = time.perf_counter()
    found = peer.lanczos(operator, k=2, max_iter=steps, which="LA", seed=seed)
    return time.perf_counter() - began, steps, sorted(found.eigenvalues.tolist(), reverse=True)


def _curvlinops(model: OnBatches, seed: int) -> Trial:
    """With ARPACK, as its documentation does, at our tolerance, and with a short basis so that it can stop early."""
    from curvlinops import HessianLinearOperator

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    began, products = time.perf_counter(), []
    operator = HessianLinearOperator(model, Identity(), weights, model.data, check_deterministic=False).to_scipy()
    start = np.random.default_rng(seed).standard_normal(operator.shape[0], dtype=np.float32)
    unfused = patch("torch.nn.functional.silu", lambda x, inplace=False: x * x.sigmoid())  # or forward mode fails
    with unfused, threadpool_limits(1, "blas"), model.register_forward_hook(lambda *_: products.append(1)):
        values = eigsh(operator, 2, which="LA", v0=start, ncv=10, tol=Gauge.tolerance, return_eigenvectors=False)
    return time.perf_counter() - began, len(products) // len(model.data), sorted(values.tolist(), reverse=True)
