"""What an optimiser holds for each weight, behind the wrappers of Lightning, Accelerate and DeepSpeed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from modules.masters import Masters, WholeMatrices


@dataclass(frozen=True, eq=False)
class TrainedWeight:
    """A weight's place in its optimiser.

    Attributes:
        weight: The module's parameter.
        optimizer: The innermost one, which computes the steps.
        group: The weight's settings.
        state: The weight's own, or under ZeRO that of the flat shard in which it lies.
        is_sharded: Whether it is the latter.
    """

    weight: Any
    optimizer: Optimizer
    group: dict[str, Any]
    state: dict[str, Any]
    is_sharded: bool = False

    @property
    def lr(self) -> float:
        return float(self.group["lr"] or 0)

    @property
    def has_state(self) -> bool:
        return bool(self.state)

    def read(self, key: str) -> Any:
        """Return an entry of the state, whole. All ranks must call this together, and none may write to the result."""
        entry = self.state[key]
        is_flat_shard = self.is_sharded and isinstance(entry, Tensor) and entry.dim()
        return Masters.read(self.weight, key) if is_flat_shard else entry


def find_trained_weights(optimizers: Iterable[Any], weights: Iterable[Tensor]) -> list[TrainedWeight | None]:
    """Return each weight's place in the optimisers, or None if it has none."""
    places = {place.weight: place for optimizer in optimizers for place in _places_in(optimizer)}
    return [places.get(weight) for weight in weights]


def learning_rates(weights: Sequence[TrainedWeight | None]) -> list[float]:
    """Return each weight's rate. At the ends of a schedule, where all are 0, return those that it began from."""
    rates = [weight.lr if weight else 0.0 for weight in weights]
    if any(rates):
        return rates
    return [float(weight.group.get("initial_lr") or 1) if weight else 0.0 for weight in weights]


def peak_rate(weights: Sequence[TrainedWeight | None]) -> float:
    """Return the highest rate of any group, now or before a scheduler changed it."""
    scheduled = [float(weight.group.get("initial_lr") or 0) for weight in weights if weight]
    return max(*scheduled, *learning_rates(weights))


def _places_in(optimizer: Any) -> Iterator[TrainedWeight]:
    zero = None
    while hasattr(optimizer, "optimizer"):
        zero = optimizer if type(optimizer).__module__.startswith("deepspeed.") else zero
        optimizer = optimizer.optimizer
    if isinstance(optimizer, WholeMatrices):
        inner = optimizer.inner
        (group,) = inner.param_groups
        for weight, replica in zip(optimizer.masters.weights, group["params"], strict=True):
            yield TrainedWeight(weight, inner, group, inner.state.get(replica, {}))
    elif zero is None:
        for group in getattr(optimizer, "param_groups", ()):
            for weight in group["params"]:
                yield TrainedWeight(weight, optimizer, group, optimizer.state.get(weight, {}))
    else:
        for weights, group, shard in _zero_groups(zero, optimizer):
            state = optimizer.state.get(shard, {})
            yield from (TrainedWeight(member, optimizer, group, state, is_sharded=True) for member in weights)


def _zero_groups(zero: Any, optimizer: Optimizer) -> Iterator[tuple[Sequence[Tensor], dict[str, Any], Tensor]]:
    """Yield the weights of each of ZeRO's flat shards, their settings, and this rank's float32 shard."""
    if hasattr(zero, "sub_group_to_group_id"):  # stage 3
        for index, shard in enumerate(zero.fp32_partitioned_groups_flat):
            yield zero.fp16_groups[index], optimizer.param_groups[zero.sub_group_to_group_id[index]], shard
        return
    weight_groups = getattr(zero, "bit16_groups", None) or getattr(zero, "bf16_groups", ())
    for weights, group in zip(weight_groups, optimizer.param_groups, strict=False):
        yield weights, group, group["params"][0]
