"""States in the coordinates of their principal components, which changes no L2 fit and makes it converge quickly."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Components:
    features: Tensor  # [layers, components + 1, examples], the largest first, and then a constant 1
    axes: Tensor  # [layers, components, hidden]: features = axes @ (state - centre)
    centre: Tensor  # [layers, 1, hidden]

    @classmethod
    def of(cls, states: Tensor, standardise: bool) -> "Components":
        """From [layers, examples, hidden]. A layer at a time, to bound the memory."""
        layers, examples, hidden = states.shape
        features = states.new_ones(layers, min(examples, hidden) + 1, examples)
        axes, centre = states.new_empty(layers, min(examples, hidden), hidden), states.mean(1, keepdim=True)
        for n, layer in enumerate(states):
            scaled, scale = layer - centre[n], torch.ones_like(centre[n])
            if standardise:
                spread = scaled.square().mean(0, keepdim=True).sqrt()
                scale = spread.where(spread > 1e-5 * centre[n].abs(), 1)  # a constant varies by its mean's rounding
            scaled /= scale
            span = torch.linalg.qr(scaled.T).Q if examples < hidden else None  # no fit leaves the examples' span
            within = scaled if span is None else scaled @ span
            rotation = torch.linalg.eigh(within.T @ within).eigenvectors.flip(1).T
            features[n, :-1] = rotation @ within.T
            axes[n] = (rotation if span is None else rotation @ span.T) / scale
        return cls(features, axes, centre)

    def first(self, count: int) -> "Components":
        count = min(count, self.axes.shape[1])
        features = torch.cat([self.features[:, :count], self.features[:, -1:]], 1)
        return Components(features, self.axes[:, :count], self.centre)

    def in_states(self, fitted: Tensor) -> tuple[Tensor, Tensor]:
        """From weights on the features, [layers, outputs, components + 1], to weights and biases on raw states."""
        weights = fitted[..., :-1] @ self.axes
        return weights, fitted[..., -1] - (weights * self.centre).sum(2)
