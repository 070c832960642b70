"""ZeRO keeps float32 master weights and optimiser state in flat shards. This reads and writes them as whole tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer


class Masters:
    """Reads and writes ZeRO's sharded float32 master weights and optimiser state, as whole tensors.

    All ranks must make the same calls.

    Args:
        zero: The engine's optimiser.
        weights: The trained parameters, in the order in which the optimiser was given them.
    """

    def __init__(self, zero: Any, weights: Sequence[nn.Parameter]) -> None:
        self.zero = zero
        self.weights = weights
        self.optimizer: Optimizer = zero.optimizer

    @property
    def shards(self) -> list[Tensor]:
        if hasattr(self.zero, "fp32_partitioned_groups_flat"):  # stage 3
            return list(self.zero.fp32_partitioned_groups_flat)
        return [group["params"][0] for group in self.optimizer.param_groups]

    @staticmethod
    def read(weight: nn.Parameter, key: str | None = None) -> Tensor:
        """Return a weight's master copy, or its optimiser state of that name."""
        from deepspeed import utils

        return utils.safe_get_full_optimizer_state(weight, key) if key else utils.safe_get_full_fp32_param(weight)

    def collect(self, key: str | None = None) -> list[Tensor]:
        """Read each weight into the first rank's host memory, as `read` does. Other ranks keep nothing."""
        wholes = (self.read(weight, key) for weight in self.weights)
        return [whole.to("cpu", copy=True) for whole in wholes if distributed.get_rank() == 0]

    def write(self, values: Sequence[Tensor]) -> None:
        from deepspeed import utils

        for weight, value in zip(self.weights, values, strict=True):
            if not hasattr(weight, "ds_tensor"):
                utils.safe_set_full_fp32_param(weight, value)
                continue
            size = weight.ds_tensor.numel()  # DeepSpeed's own setter fails where the ranks do not divide a weight
            shard = value.flatten()[distributed.get_rank() * size :][:size]
            utils.safe_set_local_fp32_param(weight, nn.functional.pad(shard, (0, size - len(shard))))

    def optimizer_state(self) -> dict[str, Any]:
        """Return what the optimiser's `state_dict` would be in a single process."""
        if isinstance(self.optimizer, WholeMatrices):
            return self.optimizer.inner.state_dict()
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in self.optimizer.state.get(self.shards[0], {}).items():
            for index, whole in enumerate(self.collect(key) if value.dim() else [value.clone() for _ in self.weights]):
                state.setdefault(index, {})[key] = whole
        (group,) = self.optimizer.param_groups
        return {"state": state, "param_groups": [group | {"params": list(range(len(self.weights)))}]}

    def restore(self, values: Sequence[Tensor], saved: dict[str, Any]) -> None:
        """Take the master weights, and an optimiser's `state_dict`, from any number of ranks."""
        if isinstance(self.optimizer, WholeMatrices):
            self.optimizer.inner.load_state_dict(saved)
            return self.write(values)
        (group,) = saved["param_groups"]
        self.optimizer.param_groups[0].update({key: value for key, value in group.items() if key != "params"})
        for key, first in saved["state"].get(0, {}).items():
            if first.dim():  # state is laid out as the masters are, so writing it to them shards it
                self.write([saved["state"][index][key] for index in range(len(self.weights))])
            for shard in self.shards:
                self.optimizer.state[shard][key] = (shard.detach() if first.dim() else first).to(
                    shard.device, copy=True
                )
        if hasattr(self.zero, "_lazy_init_hp_params_optimizer_state") and saved["state"]:
            self.zero._lazy_init_hp_params_optimizer_state()
        self.write(values)


class WholeMatrices(Optimizer):
    """Lets ZeRO drive an optimiser such as Muon, whose step needs each matrix whole.

    Every rank gathers the gradients, steps a float32 replica and keeps its own part. That suits an adapter.
    """

    masters: Masters

    def __init__(self, inner: Optimizer) -> None:
        (group,) = inner.param_groups
        super().__init__(group["params"], {"lr": group["lr"]})
        self.inner = inner

    def attach(self, masters: Masters) -> None:
        self.masters = masters
        self.inner.param_groups[0]["params"] = [masters.read(weight).clone() for weight in masters.weights]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        masters = self.masters
        replicas = self.inner.param_groups[0]["params"]
        (shard,) = masters.shards
        assert shard.grad is not None
        for replica, weight in zip(replicas, masters.weights, strict=True):
            replica.copy_(masters.read(weight))
        shard.copy_(shard.grad)  # the clipped gradient is laid out as the masters are
        for replica, weight in zip(replicas, masters.weights, strict=True):
            replica.grad = masters.read(weight).clone()
        self.inner.step()
        masters.write(replicas)
        self.param_groups[0]["lr"] = self.inner.param_groups[0]["lr"]
