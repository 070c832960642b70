"""Hessians written out in float64, and small modules that owe nothing to glassfit."""

import copy

import torch
from lightning import LightningModule
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from datamodules.probing import ProbeSet


def dense_eigenvalues(*arguments):
    """Falling."""
    return torch.linalg.eigvalsh(dense_hessian(*arguments)).flip(0)


def dense_hessian(module, mean_loss, chosen=lambda name, weight: weight.requires_grad):
    """From one row of second derivatives at a time."""
    module = copy.deepcopy(module).double().eval()
    weights = [weight.requires_grad_() for name, weight in module.named_parameters() if chosen(name, weight)]

    def flat_gradient(value, **options):
        parts = torch.autograd.grad(value, weights, materialize_grads=True, **options)
        return torch.cat([part.flatten() for part in parts])

    with sdpa_kernel(SDPBackend.MATH):
        gradient = flat_gradient(mean_loss(module), create_graph=True)
        rows = [flat_gradient(entry, retain_graph=True) for entry in gradient]
    return torch.stack(rows)


@torch.no_grad()
def dense_critical_lr(module, optimizer, trained_loss, scored_loss, max_norm=torch.inf):
    """The first rate on a fine grid at which the update of a real step raises the loss, in float64."""
    start = copy.deepcopy(module).double().eval()
    stepped, optimizer = copy.deepcopy((module, optimizer))
    optimizer.zero_grad()
    with torch.enable_grad():
        trained_loss(stepped.eval()).backward()
    nn.utils.clip_grad_norm_(stepped.parameters(), max_norm)
    optimizer.step()
    lr = optimizer.param_groups[0]["lr"]
    moved = copy.deepcopy(start)

    def raises(rate):
        for weight, before, after in zip(moved.parameters(), start.parameters(), stepped.parameters(), strict=True):
            weight.copy_(before + rate / lr * (after - before))
        return scored_loss(moved) > scored_loss(start)

    rate = lr / 100
    if raises(rate):
        return 0
    for factor in (1.3, 1.02, 1.002):
        while not raises(rate * factor):
            rate *= factor
    return rate


def assert_extremes(figures, spectrum):
    found = [figures[f"curvature/lambda_{name}"] for name in ("max", "2", "min")]
    expected = spectrum[[0, 1, -1]].tolist()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * float(spectrum.abs().max()))


def pictures(count, seed):
    """Noise, brighter in the channel of its class."""
    generator = torch.Generator().manual_seed(seed)
    classes = torch.randint(3, (count,), generator=generator)
    return torch.randn(count, 3, 6, 6, generator=generator) + torch.eye(3)[classes, :, None, None], classes


class Classifier(LightningModule):
    """With all that a measurement could disturb: dropout, running statistics, logging, and a shared generator."""

    def __init__(self, noise=0):
        super().__init__()
        torch.manual_seed(0)
        first = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Tanh())
        self.net = nn.Sequential(first, nn.Flatten(), nn.Dropout(0.3), nn.Linear(32, 3))
        self.generator = torch.Generator().manual_seed(0)
        self.noise, self.shift = noise, nn.Embedding(1, 3, max_norm=0.1) if noise else lambda _: 0

    def forward(self, images):
        noise = torch.randn(images.shape[1:], generator=self.generator) * self.noise
        return self.net(images + noise.to(images)) + self.noise * self.shift(torch.tensor(0))

    def training_step(self, batch, index=0):
        self.log("loss", loss := cross_entropy(self(batch[0].to(self.net[3].weight.dtype)), batch[1]))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def train_dataloader(self):
        return DataLoader(TensorDataset(*pictures(48, 1)), 8, shuffle=True, generator=self.generator)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*pictures(11, 2)), 8, generator=self.generator)

    def probe_set(self):
        images, classes = pictures(80, 3)
        return ProbeSet(images, {"colour": classes})


def classifier_loss(module, batch):
    return module.training_step(batch)
