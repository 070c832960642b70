"""The update that the optimiser would make next, from a copy of it. The optimiser itself is left as it was."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from modules.curvature.objective import Objective
from modules.optimizer_state import TrainedWeight, learning_rates, peak_rate
from modules.ranks import failing_together, own_slice

# Their steps treat each tensor alone, so the copy needs the state of only one at a time.
_SEPARABLE = (torch.optim.Adam, torch.optim.SGD, torch.optim.Muon)
_LONG_STEP = 1e3  # their updates are linear in the rate, and a long one is not lost in the weights' rounding
_PLAIN_STEP = {"fused": None, "foreach": False, "capturable": False}  # these leave the step's count on any device


class NoUpdate(Exception):
    """A copy of the optimiser could not take a step."""


def next_update(objective: Objective, weights: Sequence[TrainedWeight | None], gradient: Tensor) -> Tensor:
    """Return the change of the weights, per unit of the highest learning rate, if this gradient came next."""
    space = objective.space
    is_linear = all(isinstance(weight.optimizer, _SEPARABLE) for weight in weights if weight)
    highest = _LONG_STEP if is_linear else peak_rate(weights)
    present_rates = learning_rates(weights)
    rates = [rate / max(present_rates) * highest for rate in present_rates]
    together = defaultdict(list)
    for place, weight in enumerate(weights):
        if weight:
            alone = weight.is_sharded or isinstance(weight.optimizer, _SEPARABLE)
            together[weight if alone else weight.optimizer].append((place, weight))

    update = torch.zeros_like(gradient)
    parts = space.split(update)
    values = objective.leaves
    for members in together.values():
        replicas = {}
        for place, weight in members:
            replica = objective.whole_weight(place).to(space.dtype, copy=True)
            replica.grad = space.gather_weight(gradient, place).to(replica.device, copy=True)
            replicas[weight] = replica
        _step_replicas(replicas, {weight: rates[place] for place, weight in members})
        for place, weight in members:
            before = values[place].detach() if objective.sliced else own_slice(values[place].detach())
            parts[place].copy_(own_slice(replicas[weight].detach()) - before)
    if space.length(gradient) and not space.length(update):
        raise NoUpdate("a copy of the optimiser does not move the weights")
    return update.div_(highest)


def _step_replicas(replicas: dict[TrainedWeight, Tensor], rates: dict[TrainedWeight, float]) -> None:
    """Take one step on the replicas of some of an optimiser's weights, with copies of their groups and state."""
    groups: dict[int, dict[str, Any]] = {}
    state: dict[Tensor, Any] = defaultdict(dict)
    for weight, replica in replicas.items():
        if id(weight.group) not in groups:
            settings = {key: _PLAIN_STEP.get(key, value) for key, value in weight.group.items() if key != "params"}
            groups[id(weight.group)] = copy.deepcopy(settings) | {"lr": rates[weight], "params": []}
        groups[id(weight.group)]["params"].append(replica)
        state[replica] = {key: _copy_for(replica, weight.read(key)) for key in weight.state}

    original = next(iter(replicas)).optimizer
    with failing_together():
        try:
            _imitate(original, [*groups.values()], state).step()
        except (TypeError, AttributeError, KeyError, AssertionError) as error:
            raise NoUpdate(f"a copy of {type(original).__name__} cannot take a step alone ({error})") from error


def _imitate(original: Any, groups: list[dict[str, Any]], state: dict[Tensor, Any]) -> Any:
    """Return an optimiser of the same class and attributes, without the hooks and a scheduler's wrapper of `step`."""
    imitation = object.__new__(type(original))
    for name, value in vars(original).items():
        if name.endswith("_hooks"):
            setattr(imitation, name, OrderedDict())
        elif name not in ("step", "state", "param_groups"):
            setattr(imitation, name, copy.deepcopy(value))
    imitation.param_groups = groups
    imitation.state = state
    return imitation


def _copy_for(replica: Tensor, entry: Any) -> Any:
    def convert(tensor: Tensor) -> Tensor:
        is_moment = tensor.is_floating_point() and tensor.shape == replica.shape
        return tensor.to(replica, copy=True) if is_moment else tensor.clone()

    return apply_to_collection(entry, Tensor, convert)
