"""States as a probe sees them: centred, scaled, or cut down to their principal components."""

from dataclasses import dataclass

import torch
from torch import Tensor

from modules.probing.decompositions import eigenpairs, orthonormal_columns


@dataclass(frozen=True)
class Features:
    """The inputs of a probe, and the transformation that made them from the states."""

    values: Tensor  # [layers, examples, features + 1]; the last is 1, for the intercept
    centre: Tensor  # [layers, 1, hidden]
    scale: Tensor  # [layers, 1, hidden]
    axes: Tensor | None = None  # [layers, features, hidden], on the scaled states

    @classmethod
    def of(cls, states: Tensor, standardise: bool) -> "Features":
        """Centre states, [layers, examples, hidden], and scale each unit to a variance of 1 if `standardise` is set."""
        layers, examples, hidden = states.shape
        values = states.new_empty(layers, examples, hidden + 1)
        centre = states.mean(1, keepdim=True)
        values[..., -1] = 1
        centred = torch.sub(states, centre, out=values[..., :-1])
        scale = torch.ones_like(centre)
        if standardise:
            spread = torch.stack([layer.square().mean(0, keepdim=True) for layer in centred]).sqrt()
            scale = spread.where(spread > 1e-5 * centre.abs(), 1)  # a constant varies by its mean's rounding
            centred /= scale
        return cls(values, centre, scale)

    def principal(self, count: int) -> "Features":
        """Return the first `count` components, from the smaller of the two Gram matrices."""
        centred = self.values[..., :-1]
        wide = centred.shape[1] < centred.shape[2]
        _, eigenvectors = eigenpairs(centred @ centred.mT if wide else centred.mT @ centred)
        span = eigenvectors[..., -count:]
        axes = orthonormal_columns(centred.mT @ span.flip(2)) if wide else span
        return Features(torch.cat([centred @ axes, self.values[..., -1:]], 2), self.centre, self.scale, axes.mT)

    def in_states(self, fitted: Tensor) -> tuple[Tensor, Tensor]:
        """Convert weights on the features, [layers, outputs, features + 1], to weights and biases on raw states."""
        weights = (fitted[..., :-1] if self.axes is None else fitted[..., :-1] @ self.axes) / self.scale
        return weights, fitted[..., -1] - (weights * self.centre).sum(2)
