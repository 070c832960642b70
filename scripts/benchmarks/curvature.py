"""The top two Hessian eigenvalues of a LoRA adapter, by glassfit and by three other libraries.

All get the same model, batch and loss function, with plain attention. Each trial has a batch and a seed of its own.
"""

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
from scipy.sparse.linalg import eigsh
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from benchmarks import public_file
from callbacks.curvature import contract_loss
from datamodules import InputError
from datamodules.sft import SFTDataModule
from modules.backbone.source import DEFAULT_MODEL
from modules.curvature import Gauge
from modules.curvature.hessian import twice_differentiable
from modules.sft import SFT

TRAINING_STEPS = 10
Trial = tuple[float, int, list[float]]  # seconds, products, eigenvalues


class OnBatch(nn.Module):
    """The mean loss, in the shape of a model and its inputs."""

    def __init__(self, module: SFT, batch: Any) -> None:
        super().__init__()
        self.module, self.batch = module, batch

    def forward(self, _: Tensor) -> Tensor:
        return self.module.loss(self.batch).mean.reshape(1, 1)


class Identity(nn.MSELoss):
    def forward(self, output: Tensor, _: Tensor) -> Tensor:
        return output.sum()


def curvature(path: str | None = None, model: str = DEFAULT_MODEL, trials: int = 5, rows: int = 1) -> dict[str, Any]:
    """Time the top two eigenvalues in a rank-16 adapter that has taken ten steps. At its start it is degenerate.

    Args:
        path: A file of instructions. By default the preferences set under GLASSFIT_TEST_DATA or ../shared/data.
        model: The model.
        trials: How many batches and seeds.
        rows: Rows in a batch.
    """
    if not all(map(find_spec, ["hessian_eigenthings", "curvlinops"])):
        raise InputError("This benchmark needs its peers. See docs/performance.md for how to install them.")
    seed_everything(0, verbose=False)
    module = SFT(name=model)
    data = SFTDataModule(module.chat, path=path or public_file("preferences/instruction-data-with-preference.json"))
    data.setup("validate")
    batches = data.loss_batches(trials + TRAINING_STEPS, rows)
    module.configure_model()
    optimizer = torch.optim.AdamW([weight for weight in module.parameters() if weight.requires_grad], 5e-4)
    for batch in batches[trials:]:
        module.loss(batch).mean.backward()
        optimizer.step()
        optimizer.zero_grad()

    found = defaultdict(list)
    for seed, batch in enumerate(batches[:trials]):
        exact = _ours(module, batch, 1000 + seed, tolerance=1e-4, smallest=False)[2]
        wrapped = OnBatch(module.eval(), batch)

        def error(values: list[float], exact: list[float] = exact) -> float:
            return max(abs(value / truth - 1) for value, truth in zip(values, exact, strict=True))

        runs = {
            "glassfit": _ours(module, batch, seed, smallest=False),
            "glassfit_loose": _ours(module, batch, seed, smallest=False, tolerance=0.03),
        }
        target = max(error(runs["glassfit"][2]), 1e-4)
        with twice_differentiable(module):
            runs["pyhessian"] = _pyhessian(wrapped, seed)
            runs["eigenthings"] = _eigenthings(wrapped, seed, lambda values, most=target: error(values) <= most)
            runs["curvlinops"] = _curvlinops(wrapped, seed)
        print(f"trial {seed}: eigenvalues {exact[0]:.5g} and {exact[1]:.5g}")
        for name, (seconds, products, values) in runs.items():
            found[name].append((seconds, products, error(values)))
            print(f"  {name}: {seconds:.1f} s, {products} products, error {error(values):.1e}", flush=True)

    figures = {}
    for name, own in found.items():
        seconds, products, errors = zip(*own, strict=True)
        figures[name] = {
            "seconds": round(fmean(seconds), 1),
            "products": fmean(products),
            "error": float(f"{max(errors):.1e}"),
        }
    ratios = {name: round(figures[name]["seconds"] / figures["glassfit"]["seconds"], 2) for name in figures}
    return (
        figures
        | {f"{name}_ratio": ratios[name] for name in ("eigenthings", "curvlinops")}
        | {"ratio": ratios["pyhessian"]}
    )


def _ours(module: SFT, batch: Any, seed: int, **settings: Any) -> Trial:
    gauge, began = Gauge(**settings), time.perf_counter()
    with gauge.hessian(module, contract_loss, [batch], graphs_to_keep=1) as hessian:
        found = gauge.measure(hessian, seed=seed)
    return time.perf_counter() - began, found.products, found.eigenpairs.largest


def _pyhessian(model: OnBatch, seed: int) -> Trial:
    """With its own defaults, on a single batch, for which it keeps the gradient's graph."""
    torch.manual_seed(seed)
    began, products = time.perf_counter(), []
    with warnings.catch_warnings(action="ignore"):  # of its own backward pass
        estimator = pyhessian.hessian(model, Identity(), data=(torch.zeros(1), torch.zeros(1)), cuda=False)
    estimator.gradsH[0].register_hook(lambda _: products.append(1))
    values, _ = estimator.eigenvalues(top_n=2)
    seconds = time.perf_counter() - began
    model.zero_grad()
    return seconds, len(products), values


def _eigenthings(model: OnBatch, seed: int, good_enough: Callable[[list[float]], bool]) -> Trial:
    """It runs a fixed number of steps. It is told the fewest that reach our error, which no user could know."""
    import hessian_eigenthings as peer
    from hessian_eigenthings.param_utils import select_parameters

    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert set(select_parameters(model, None)) == trained
    operator = peer.HessianOperator(model, [torch.zeros(1)], lambda model, inputs: model(inputs).sum())
    start = torch.randn(operator.size, generator=torch.Generator().manual_seed(seed))
    long = peer.lanczos_tridiagonal(operator, start, 20)
    for steps in range(3, long.iterations + 1):
        matrix = long.alphas[:steps].diag() + long.betas[: steps - 1].diag(-1)
        if good_enough(torch.linalg.eigvalsh(matrix.double()).flip(0)[:2].tolist()):
            break
    began = time.perf_counter()
    found = peer.lanczos(operator, k=2, max_iter=steps, which="LA", seed=seed)
    return time.perf_counter() - began, steps, sorted(found.eigenvalues.tolist(), reverse=True)


def _curvlinops(model: OnBatch, seed: int) -> Trial:
    """With ARPACK, as its documentation does, at our tolerance, and with a short basis so that it can stop early."""
    from curvlinops import HessianLinearOperator

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    began, products = time.perf_counter(), []
    data = [(torch.zeros(1, 1), torch.zeros(1, 1))]
    operator = HessianLinearOperator(model, Identity(), weights, data, check_deterministic=False).to_scipy()
    start = np.random.default_rng(seed).standard_normal(operator.shape[0], dtype=np.float32)
    unfused = patch("torch.nn.functional.silu", lambda x, inplace=False: x * x.sigmoid())  # or forward mode fails
    with unfused, threadpool_limits(1, "blas"), model.register_forward_hook(lambda *_: products.append(1)):
        values = eigsh(operator, 2, which="LA", v0=start, ncv=10, tol=Gauge.tolerance, return_eigenvectors=False)
    return time.perf_counter() - began, len(products), sorted(values.tolist(), reverse=True)
