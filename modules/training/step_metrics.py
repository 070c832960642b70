"""The metrics of a training step, which come from the device in one read, since each read stalls a GPU's queue."""

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor


class StepMetrics:
    """Gathers scalars on the device during a global batch, and brings them to the host together after it."""

    def __init__(self) -> None:
        self._parts: dict[str, Tensor] = {}
        self._shared: dict[str, Tensor] = {}

    def add_part(self, name: str, part: Tensor) -> None:
        """Add a micro-batch's part of a metric that is summed over accumulation and ranks."""
        self._parts[name] = part.detach().reshape(()) + self._parts.get(name, 0.0)

    def set_shared(self, name: str, value: Tensor) -> None:
        """Set a metric that is the same on all ranks."""
        self._shared[name] = value.detach()

    def read(self, strategy: Strategy) -> dict[str, Tensor]:
        """Return the step's metrics on the host, and begin the next step's. All ranks call this together."""
        parts, self._parts = self._parts, {}
        shared, self._shared = self._shared, {}
        if not parts:
            return shared
        device = strategy.root_device
        sums = strategy.reduce(torch.stack([part.to(device) for part in parts.values()]), reduce_op="sum")
        values = torch.stack([*sums, *(value.to(device) for value in shared.values())]).cpu()
        return dict(zip([*parts, *shared], values, strict=True))
