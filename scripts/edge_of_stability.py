"""Train a small network on its whole data at each step, and watch `curvature/edge` rise to 1 and stay there."""

from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from modules.curvature import measure_curvature

STEPS = 3000
MEASURED_EVERY = 250
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "gradient descent": partial(torch.optim.SGD, lr=0.1),
    "Adam": partial(torch.optim.Adam, lr=0.003),
}


def squared_error(network: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    inputs, targets = batch
    return nn.functional.mse_loss(network(inputs), targets)


def train(name: str) -> list[float]:
    """Fit random targets with one of the optimisers. Print each measurement, and return the edges."""
    torch.manual_seed(0)
    batch = torch.randn(256, 8), torch.randn(256, 1)
    network = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = OPTIMIZERS[name](network.parameters())
    edges = []
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        squared_error(network, batch).backward()
        optimizer.step()
        if step % MEASURED_EVERY == 0:
            metrics = measure_curvature(network, squared_error, [batch], optimizer, top=1, smallest=False)
            edges.append(metrics["curvature/edge"])
            raw = optimizer.param_groups[0]["lr"] * metrics["curvature/lambda_max"]
            print(f"{name}, step {step}: loss {metrics['curvature/loss']:.3f}, lr * λ {raw:.2f}, edge {edges[-1]:.2f}")
    return edges


def settled_edges() -> dict[str, float]:
    """Return each optimiser's median edge over the second half of training."""
    return {name: median(train(name)[STEPS // MEASURED_EVERY // 2 :]) for name in OPTIMIZERS}


if __name__ == "__main__":
    for optimizer_name, edge in settled_edges().items():
        print(f"{optimizer_name} settles at an edge of {edge:.2f}")
