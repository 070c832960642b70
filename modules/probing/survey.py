"""Probes scored on held-out groups, beside the controls that could explain their scores away."""

import random
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.probing import ProbeSet
from modules.evaluation.classification import score_classifiers
from modules.probing.baselines import score_baselines
from modules.probing.comparison import HeldOutHits
from modules.probing.hooked import Forward
from modules.probing.labels import check_labels, labelled_rows, list_classes
from modules.probing.probes import Fitter, Probe, Probes
from modules.probing.states import Layers, choose_layers, read_states
from modules.probing.texts import ProbeData, tokenise_probe_data

DEFAULT_PCA = (10,)  # the numbers of principal components that the controls see
_NO_CONTROL = ""  # in the place of a control's name, this marks the probe itself
_FoldProbes = dict[tuple[str, str], Probe]  # by the names of the label and the control


@dataclass(frozen=True)
class Survey:
    """The first fold's probes, and the metrics of all folds together, with their controls."""

    probes: Probes
    results: dict[str, float]
    hits: dict[str, HeldOutHits]  # by label


def probe_layers(
    module: nn.Module,
    data: ProbeData,
    layers: Layers | None = None,
    forward: Forward | None = None,
    batch_size: int = 16,
    precision: AbstractContextManager[Any] | None = None,
    pca: Sequence[int] = DEFAULT_PCA,
    tokenizer: Any = None,
    **settings: Any,
) -> Survey:
    """Probe a model's layers for the data's labels, with all controls. It needs no trainer.

    This is `read_states` followed by `survey_layers`, which takes `pca` and `settings`. The model, and not the fit,
    runs inside the context `precision`. A state that is not finite raises `FloatingPointError`. `data` may be a
    labelled file or hold texts, which `tokenise_probe_data` reads with `tokenizer`.
    """
    data = tokenise_probe_data(module, data, tokenizer)
    layers = choose_layers(module, layers)
    with precision or nullcontext():
        states = read_states(module, data, layers, forward, batch_size, keep_on="either")
    if not all(layer_states.isfinite().all() for layer_states in states):
        raise FloatingPointError("a state is not finite")
    settings.setdefault("device", next(module.parameters()).device)
    return survey_layers(states, data, layers, pca=pca, **settings)


def survey_layers(
    states: Tensor,
    data: ProbeSet,
    layers: Sequence[Any] | None = None,
    folds: int = 1,
    pca: Sequence[int] = (),
    seed: int = 0,
    *,
    baselines: Mapping[str, float] | None = None,
    device: torch.device | None = None,
    **settings: Any,
) -> Survey:
    """Fit a probe for each layer and label, and score it on held-out groups beside its controls.

    The controls are a probe on permuted labels, the majority class and, if the data has texts, a classifier on the
    words alone. With several folds, the held-out examples of all of them are scored together.

    Args:
        states: [layers, examples, hidden], as `read_states` gives them.
        data: The labels and groups.
        layers: Which layers the states are from. In the keys, a layer that has a name is numbered by its place.
        folds: The number of cross-validation folds. 1 holds out a quarter of the groups.
        pca: For each k, a further control that sees only the first k principal components.
        seed: Seeds the split and the permutation.
        baselines: What `score_baselines` returned for this data, `folds` and `seed`, to save computing it again.
        device: Where to fit, if not where the states are. They then go there a layer at a time.
        settings: Those of `Fitter`.
    """
    splits = check_labels(data, folds, seed)
    layers = list(range(len(states)) if layers is None else layers)
    layer_numbers = [layer if isinstance(layer, int) else place for place, layer in enumerate(layers)]
    permuted = {name: _permute(values, splits, seed) for name, values in data.labels.items()}
    fitter = Fitter(**settings)
    fits = [_fit_fold(states, data, permuted, ~held_out, fitter, pca, device) for held_out in splits]

    results: dict[str, float] = {}
    hits_by_label = {}
    for name, values in data.labels.items():
        test_rows = [labelled_rows(values, held_out) for held_out in splits]
        results[f"probes/{name}/n"] = sum(len(rows) for rows in test_rows)
        results[f"probes/{name}/converged"] = float(all(fit[name, _NO_CONTROL].converged for fit in fits))
        controls = [control for label, control in fits[0] if label == name]
        for control in controls:
            # Against the true labels, a permuted probe would score 0 or 1 by the luck of its shuffle.
            targets = permuted[name] if control == "permuted" else values
            probes = [fit[name, control] for fit in fits]
            logits, truth = _predict_held_out(probes, states, test_rows, targets, list_classes(name, values))
            hits = (logits.argmax(2) == truth).cpu()
            if control == _NO_CONTROL:
                groups = data.group_names()[np.concatenate(test_rows)].tolist()
                scores = score_classifiers(logits, truth, groups)
                hits_by_label[name] = HeldOutHits(hits, groups)
            else:
                scores = [{f"control/{control}": fmean(layer_hits)} for layer_hits in hits.tolist()]
            for number, score in zip(layer_numbers, scores, strict=True):
                results |= {f"probes/{name}/layer_{number}/{key}": value for key, value in score.items()}
    results |= score_baselines(data, folds, seed) if baselines is None else baselines
    first_fold = {name: fits[0][name, _NO_CONTROL] for name in data.labels}
    return Survey(Probes(layers, first_fold), results, hits_by_label)


def _fit_fold(
    states: Tensor,
    data: ProbeSet,
    permuted: dict[str, list[Any]],
    train_mask: np.ndarray,
    fitter: Fitter,
    pca: Sequence[int],
    device: torch.device | None,
) -> _FoldProbes:
    """Fit each label's probe and its controls on one fold's training examples."""
    rows = np.flatnonzero(train_mask).tolist()

    def training_labels(labels: Mapping[str, Sequence[Any]], control: str) -> dict[tuple[str, str], list[Any]]:
        return {(name, control): [values[row] for row in rows] for name, values in labels.items()}

    fit = partial(fitter.fit, states, rows=rows, device=device)
    probes = fit(training_labels(data.labels, _NO_CONTROL) | training_labels(permuted, "permuted"))
    for count in pca:
        probes |= fit(training_labels(data.labels, f"pca_{count}"), components=count)
    return probes


def _permute(values: Sequence[Any], splits: list[np.ndarray], seed: int) -> list[Any]:
    """Shuffle a label's values within each part of the split, so that every part keeps its classes."""
    shuffled = list(values)
    rng = random.Random(seed)
    never_held_out = ~np.any(splits, axis=0)
    for part in [*splits, never_held_out]:
        rows = labelled_rows(values, part).tolist()
        for row, source in zip(rows, rng.sample(rows, len(rows)), strict=True):
            shuffled[row] = values[source]
    return shuffled


def _predict_held_out(
    probes: list[Probe], states: Tensor, test_rows: list[np.ndarray], targets: Sequence[Any], classes: list[Any]
) -> tuple[Tensor, Tensor]:
    """Apply each fold's probe to its held-out rows. Return [layers, rows, classes] logits, and the true classes.

    A class that a fold never saw gets a logit of minus infinity, and so is never predicted.
    """
    fold_logits = []
    for probe, rows in zip(probes, test_rows, strict=True):
        logits = states.new_full((len(states), len(rows), len(classes)), -torch.inf)
        columns = [classes.index(seen) for seen in probe.classes]
        logits[..., columns] = probe.logits(states[:, rows])
        fold_logits.append(logits)
    truth = [classes.index(targets[row]) for row in np.concatenate(test_rows)]
    return torch.cat(fold_logits, 1), torch.tensor(truth, device=states.device)
