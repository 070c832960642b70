"""Fitted probes: fitting, applying, saving and loading."""

import json
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from datamodules import InputError
from modules.probing.components import Components
from modules.probing.logistic import fit_logistic

PROBES_FORMAT = 1
Method = Literal["logistic", "mean_difference"]


@dataclass(frozen=True)
class Probe:
    """One label's, on raw states. A binary label has one output, which favours its second class."""

    classes: list[Any]
    weights: Tensor  # [layers, outputs, hidden]
    biases: Tensor  # [layers, outputs]
    converged: bool = True

    def logits(self, states: Tensor) -> Tensor:
        """[layers, examples, classes], from [layers, examples, hidden]. Their softmax is a logistic probe's belief."""
        if states.dim() != 3 or states.shape[::2] != self.weights.shape[::2]:
            layers, _, hidden = self.weights.shape
            raise InputError(f"These probes take states of [{layers}, examples, {hidden}], not {list(states.shape)}.")
        logits = torch.baddbmm(self.biases[:, None].to(states), states, self.weights.mT.to(states))
        return torch.nn.functional.pad(logits, (len(self.classes) - logits.shape[2], 0))


@dataclass(frozen=True)
class Probes:
    layers: list[Any]  # as `read_states` takes them
    labels: dict[str, Probe]

    def predict(self, states: Tensor) -> dict[str, list[list[Any]]]:
        """By label, each layer's class for each example."""
        return {
            name: [[probe.classes[n] for n in layer] for layer in probe.logits(states).argmax(2).tolist()]
            for name, probe in self.labels.items()
        }

    def save(self, path: str | Path) -> None:
        tensors = {
            f"{name}/{part}": getattr(probe, part).cpu().clone(memory_format=torch.contiguous_format)
            for name, probe in self.labels.items()
            for part in ("weights", "biases")
        }
        labels = {name: {"classes": each.classes, "converged": each.converged} for name, each in self.labels.items()}
        about = {"format_version": PROBES_FORMAT, "layers": self.layers, "labels": labels}
        save_file(tensors, path, {"glassfit": json.dumps(about)})

    @classmethod
    def load(cls, path: str | Path) -> "Probes":
        try:
            with safe_open(path, "pt") as file:
                about = json.loads((file.metadata() or {})["glassfit"])
                if about["format_version"] > PROBES_FORMAT:
                    raise InputError(f"{path} was saved by a newer glassfit. Upgrade to open it.")
                labels = {
                    name: Probe(
                        weights=file.get_tensor(f"{name}/weights"), biases=file.get_tensor(f"{name}/biases"), **own
                    )
                    for name, own in about["labels"].items()
                }
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{path} is damaged, or does not hold glassfit's probes.") from error
        return cls(about["layers"], labels)


def fit_probes(
    states: Tensor,
    labels: Mapping[str, Sequence[Any]],
    method: Method = "logistic",
    c: float = 1.0,
    standardise: bool = True,
) -> Probes:
    """A probe for each layer of `states`, [layers, examples, hidden], and each label, on the states' device.

    Args:
        states: In float32 or float64.
        labels: By name, each example's class, or None.
        method: `mean_difference` picks the class whose mean state is nearest. Its weights are in the states' units.
        c: The inverse of the logistic probe's L2 penalty, as scikit-learn's C.
        standardise: Give each unit a variance of 1 before the logistic fit.
    """
    fitted = (
        fit_means(states, labels)
        if method == "mean_difference"
        else fit_components(Components.of(states, standardise), labels, c)
    )
    return Probes(list(range(len(states))), fitted)


def fit_components(components: Components, labels: Mapping[Any, Sequence[Any]], c: float) -> dict[Any, Probe]:
    """Labels with as many classes are fitted together."""
    coded = {name: _one_hot(name, values, components.features) for name, values in labels.items()}
    alike, probes = defaultdict(list), {}
    for name, (classes, _) in coded.items():
        alike[len(classes)].append(name)
    for count, names in alike.items():
        targets = torch.stack([coded[name][1] for name in names])
        known = targets.sum(1, keepdim=True)
        fitted, converged = fit_logistic(components.features, targets[:, 1:] if count == 2 else targets, known, c)
        weights, biases = (each.unflatten(1, (len(names), -1)) for each in components.in_states(fitted.flatten(1, 2)))
        for n, name in enumerate(names):
            probes[name] = Probe(coded[name][0], weights[:, n], biases[:, n], bool(converged[:, n].all()))
    return {name: probes[name] for name in labels}


def fit_means(states: Tensor, labels: Mapping[Any, Sequence[Any]]) -> dict[Any, Probe]:
    """With m a class's mean, and μ the mean of those, its logit is (m - μ) · (state - (m + μ) / 2)."""
    probes = {}
    for name, values in labels.items():
        classes, members = _one_hot(name, values, states)
        means = (members / members.sum(1, keepdim=True)) @ states
        means, origin = (means[:, 1:], means[:, :1]) if len(classes) == 2 else (means, means.mean(1, keepdim=True))
        probes[name] = Probe(classes, means - origin, -((means - origin) * (means + origin)).sum(2) / 2)
    return probes


def list_classes(name: Hashable, values: Sequence[Any]) -> list[Any]:
    classes = sorted(set(values) - {None}, key=lambda value: (isinstance(value, str), value))
    if len(classes) < 2:
        raise InputError(f"A probe needs two classes to learn from, and {name} has {classes or 'none'}. Add examples.")
    return classes


def _one_hot(name: Hashable, values: Sequence[Any], like: Tensor) -> tuple[list[Any], Tensor]:
    """The classes in order, and [classes, examples]."""
    classes = list_classes(name, values)
    return classes, like.new_tensor([[value == each for value in values] for each in classes])
