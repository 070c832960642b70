"""Fitted probes: fitting, applying, saving and loading."""

import json
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from datamodules.errors import InputError, require_at_least
from datamodules.stored_formats import FORMAT_VERSIONS, require_known_format
from modules.probing.features import Features
from modules.probing.labels import list_classes
from modules.probing.logistic import fit_logistic

Method = Literal["logistic", "mean_difference"]
STATES_AT_ONCE = 2**20  # numbers, so that they stay in a CPU's cache; a GPU takes 256 times as many


@dataclass(frozen=True)
class Probe:
    """One label's, on raw states. A binary label has one output, which favours its second class."""

    classes: list[Any]
    weights: Tensor  # [layers, outputs, hidden]
    biases: Tensor  # [layers, outputs]
    converged: bool = True

    def logits(self, states: Tensor) -> Tensor:
        """Return [layers, examples, classes] logits for [layers, examples, hidden] states.

        Their softmax is a logistic probe's belief.
        """
        if states.dim() != 3 or states.shape[::2] != self.weights.shape[::2]:
            layers, _, hidden = self.weights.shape
            raise InputError(f"These probes take states of [{layers}, examples, {hidden}], not {list(states.shape)}.")
        logits = torch.baddbmm(self.biases[:, None].to(states), states, self.weights.mT.to(states))
        return torch.nn.functional.pad(logits, (len(self.classes) - logits.shape[2], 0))


@dataclass(frozen=True)
class Probes:
    """A fitted linear probe for each label, at each of `layers`."""

    layers: list[Any]  # as `read_states` takes them
    labels: dict[str, Probe]

    def predict(self, states: Tensor) -> dict[str, list[list[Any]]]:
        """Return, for each label, the class that each layer's probe gives each example."""
        return {
            name: [[probe.classes[index] for index in layer] for layer in probe.logits(states).argmax(2).tolist()]
            for name, probe in self.labels.items()
        }

    def save(self, path: str | Path) -> None:
        tensors = {
            f"{name}/{part}": getattr(probe, part).cpu().clone(memory_format=torch.contiguous_format)
            for name, probe in self.labels.items()
            for part in ("weights", "biases")
        }
        labels = {
            name: {"classes": label_probe.classes, "converged": label_probe.converged}
            for name, label_probe in self.labels.items()
        }
        about = {"format_version": FORMAT_VERSIONS["probes"], "layers": self.layers, "labels": labels}
        save_file(tensors, path, {"glassfit": json.dumps(about)})

    @classmethod
    def load(cls, path: str | Path) -> "Probes":
        try:
            with safe_open(path, "pt") as file:
                about = json.loads((file.metadata() or {})["glassfit"])
                require_known_format("probes", about["format_version"], path)
                labels = {
                    name: Probe(
                        weights=file.get_tensor(f"{name}/weights"),
                        biases=file.get_tensor(f"{name}/biases"),
                        **description,
                    )
                    for name, description in about["labels"].items()
                }
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{path} is damaged, or does not hold glassfit's probes.") from error
        return cls(about["layers"], labels)


@dataclass(frozen=True)
class Fitter:
    """Fits linear probes on all layers at once.

    Args:
        method: L2 logistic regression, or the nearest class mean, whose weights are in the states' own units.
        c: The inverse of the L2 penalty, as scikit-learn's C.
        standardise: Give each unit a variance of 1 before the logistic fit.
        tolerance: Where the logistic fit stops. The default is closer to the optimum than scikit-learn's.
    """

    method: Method = "logistic"
    c: float = 1.0
    standardise: bool = True
    tolerance: float = 0.05

    def __post_init__(self) -> None:
        require_at_least(1e-12, "probes", c=self.c, tolerance=self.tolerance)
        if self.method not in get_args(Method):
            raise InputError(f"The probes' method is logistic or mean_difference, not {self.method}.")

    def fit(
        self,
        states: Tensor,
        labels: Mapping[Any, Sequence[Any]],
        components: int | None = None,
        rows: list[int] | None = None,
        device: torch.device | None = None,
    ) -> dict[Any, Probe]:
        """Fit a probe for each label, a few layers at a time. Labels with equally many classes are fitted together.

        Args:
            states: [layers, examples, hidden].
            labels: By name, each example's class or None.
            components: Fit on so many principal components, and not on all of the states.
            rows: Fit on these examples alone, which `labels` then describes.
            device: Where to fit, if not where the states are. They then go there a layer at a time.
        """
        is_elsewhere = device is not None and states.is_cpu and device.type != "cpu"
        like = states.new_empty(0, device=device if is_elsewhere else states.device)
        numbers_at_once = STATES_AT_ONCE * (1 if states.is_cpu else 256)
        layer_size = (states.shape[1] if rows is None else len(rows)) * states.shape[2]
        layers_at_once = 1 if is_elsewhere else max(1, numbers_at_once // layer_size)
        coded = {name: _one_hot(name, values, like) for name, values in labels.items()}
        alike = defaultdict(list)
        probes = {}
        for name, (classes, _) in coded.items():
            alike[len(classes)].append(name)
        parts = defaultdict(list)
        for layer_states in states.split(layers_at_once):
            fitted_states = (layer_states if rows is None else layer_states[:, rows]).to(like.device)
            features = Features.of(fitted_states, self.standardise and self.method == "logistic")
            features = features.principal(components) if components else features
            for count, names in alike.items():
                fitted, converged = self._solve(features.values, torch.stack([coded[name][1] for name in names]))
                parts[count].append((*features.in_states(fitted.flatten(1, 2)), converged))
        for count, names in alike.items():
            weights, biases, converged = (
                torch.cat(chunks).unflatten(1, (len(names), -1)) for chunks in zip(*parts[count], strict=True)
            )
            for index, name in enumerate(names):
                probes[name] = Probe(
                    coded[name][0], weights[:, index], biases[:, index], bool(converged[:, index].all())
                )
        return {name: probes[name] for name in labels}

    def _solve(self, features: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights, and whether each fit converged. `members` is one-hot, [labels, classes, examples]."""
        binary = members.shape[1] == 2
        if self.method == "logistic":
            return fit_logistic(
                features, members[:, int(binary) :], members.sum(1, keepdim=True), self.c, self.tolerance
            )
        # With m a class's mean, and o the other's or the mean of all, its logit is (m - o) · (state - (m + o) / 2).
        means = ((members / members.sum(2, keepdim=True)).flatten(0, 1) @ features).unflatten(1, members.shape[:2])
        means, origin = means[:, :, int(binary) :], means[:, :, :1] if binary else means.mean(2, keepdim=True)
        weights = means - origin
        weights[..., -1] = -(weights * (means + origin)).sum(3) / 2
        return weights, torch.ones(weights.shape[:2], dtype=torch.bool)


def fit_probes(states: Tensor, labels: Mapping[str, Sequence[Any]], **settings: Any) -> Probes:
    """Fit a probe for each layer of `states`, [layers, examples, hidden], and each label, on the states' device.

    `labels` has each example's class, or None, by name. `settings` are those of `Fitter`.
    """
    return Probes(list(range(len(states))), Fitter(**settings).fit(states, labels))


def _one_hot(name: Hashable, values: Sequence[Any], like: Tensor) -> tuple[list[Any], Tensor]:
    """Return the classes in order, and [classes, examples]."""
    classes = list_classes(name, values)
    return classes, like.new_tensor([[value == class_value for value in values] for class_value in classes])
