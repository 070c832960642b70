"""Probes scored on held-out groups, beside what could explain their scores away."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules import InputError
from datamodules.probing import ProbeSet
from modules.evaluation import guess_from_words
from modules.evaluation.classification import score_classifiers
from modules.probing.probes import Fitter, Probe, Probes, list_classes

MAX_CLASSES = 256


@dataclass(frozen=True)
class Survey:
    probes: Probes  # the first fold's
    results: dict[str, float]


def survey_layers(
    states: Tensor,
    data: ProbeSet,
    layers: Sequence[Any] | None = None,
    folds: int = 1,
    pca: Sequence[int] = (),
    seed: int = 0,
    **settings: Any,
) -> Survey:
    """Fit on each fold's other examples, and score all held-out ones together.

    Args:
        states: [layers, examples, hidden], as `read_states` gives them.
        data: The labels and groups.
        layers: Which layers those are. One that is named is numbered by its place.
        folds: 1 holds out a quarter of the groups.
        pca: For each k, a control that sees only the first k principal components.
        seed: Seeds the split and the permutation.
        settings: Those of `Fitter`.
    """
    splits, layers = check_labels(data, folds, seed), list(range(len(states)) if layers is None else layers)
    shuffled = {name: _permute(values, splits, seed) for name, values in data.labels.items()}
    fits = [_fit_fold(states, data, shuffled, ~held_out, Fitter(**settings), pca) for held_out in splits]
    numbers = [layer if isinstance(layer, int) else n for n, layer in enumerate(layers)]
    results: dict[str, float] = {}
    for name, values in data.labels.items():
        classes, scored = list_classes(name, values), _scored(values, splits)
        rows = np.concatenate(scored)
        results[f"probes/{name}/n"] = len(rows)
        results[f"probes/{name}/converged"] = float(all(fit[name, ""].converged for fit in fits))
        for control in (control for label, control in fits[0] if label == name):
            # Against the true labels, a permuted probe would score 0 or 1 by the luck of its shuffle.
            asked = shuffled[name] if control == "permuted" else values
            truth = torch.tensor([classes.index(asked[n]) for n in rows], device=states.device)
            parts = zip(fits, scored, strict=True)
            logits = torch.cat([_logits(fit[name, control], states[:, own], classes) for fit, own in parts], 1)
            if control:
                scores = [{f"control/{control}": fmean(each)} for each in (logits.argmax(2) == truth).tolist()]
            else:
                scores = score_classifiers(logits, truth, data.group_names()[rows].tolist())
            for number, score in zip(numbers, scores, strict=True):
                results |= {f"probes/{name}/layer_{number}/{key}": value for key, value in score.items()}
    return Survey(Probes(layers, {name: fits[0][name, ""] for name in data.labels}), results)


def guess_without_states(data: ProbeSet, folds: int = 1, seed: int = 0) -> dict[str, float]:
    """The accuracy, on the same splits, of the commonest class, and of logistic regression on the words."""
    splits, results = check_labels(data, folds, seed), dict[str, float]()
    for name, values in data.labels.items():
        hits: dict[str, list[bool]] = {"majority": [], "words": []}
        for held_out, scored in zip(splits, _scored(values, splits), strict=True):
            known = [n for n in np.flatnonzero(~held_out).tolist() if values[n] is not None]
            [(commonest, _)] = Counter(values[n] for n in known).most_common(1)
            hits["majority"] += [values[n] == commonest for n in scored]
            if data.texts is not None and len(scored):
                examples = [(data.texts[n], str(values[n])) for n in known]
                guesses = guess_from_words(examples, [(data.texts[n], ()) for n in scored])
                hits["words"] += [guess == str(values[n]) for guess, n in zip(guesses, scored, strict=True)]
        results |= {f"probes/{name}/control/{control}": fmean(each) for control, each in hits.items() if each}
    return results


def check_labels(data: ProbeSet, folds: int, seed: int) -> list[np.ndarray]:
    """The splits, once each label is known to have something to fit and to score."""
    if not data.labels:
        raise InputError("There is nothing to probe for. Give the ProbeSet labels.")
    splits = data.splits(folds, seed)
    for name, values in data.labels.items():
        if (count := len(list_classes(name, values))) > MAX_CLASSES:
            raise InputError(f"{name} has {count} classes, and a probe takes {MAX_CLASSES}. Put its values into bins.")
        if any(isinstance(value, float) and not value.is_integer() for value in values):
            raise InputError(f"{name} holds fractions, and a probe needs classes. Put its values into bins.")
        for held_out in splits:
            list_classes(f"{name}, outside the held-out groups,", list(compress(values, ~held_out)))
        if not any(map(len, _scored(values, splits))):
            raise InputError(f"No held-out example has the label {name}. Add examples.")
    return splits


def _fit_fold(
    states: Tensor,
    data: ProbeSet,
    shuffled: dict[str, list[Any]],
    fitted: np.ndarray,
    fitter: Fitter,
    pca: Sequence[int],
) -> dict[tuple[str, str], Probe]:
    """By label and control; the probe itself is the control ""."""
    rows = np.flatnonzero(fitted).tolist()
    states, labels = states[:, rows], {name: [values[n] for n in rows] for name, values in data.labels.items()}
    both = {(name, ""): values for name, values in labels.items()}
    both |= {(name, "permuted"): [values[n] for n in rows] for name, values in shuffled.items()}
    probes = fitter.fit(states, both)
    for k in pca:
        probes |= fitter.fit(states, {(name, f"pca_{k}"): values for name, values in labels.items()}, components=k)
    return probes


def _permute(values: Sequence[Any], splits: list[np.ndarray], seed: int) -> list[Any]:
    """Within each part of the split, which so keeps its classes."""
    shuffled, rng = list(values), random.Random(seed)
    for rows in _scored(values, [*splits, ~np.any(splits, axis=0)]):
        for row, source in zip(rows, rng.sample(rows.tolist(), len(rows)), strict=True):
            shuffled[row] = values[source]
    return shuffled


def _scored(values: Sequence[Any], splits: list[np.ndarray]) -> list[np.ndarray]:
    labelled = np.array([value is not None for value in values])
    return [np.flatnonzero(held_out & labelled) for held_out in splits]


def _logits(probe: Probe, states: Tensor, classes: list[Any]) -> Tensor:
    """Over all of a label's classes. One that the fold never saw is never guessed."""
    logits = states.new_full((*states.shape[:2], len(classes)), -torch.inf)
    logits[..., [classes.index(each) for each in probe.classes]] = probe.logits(states)
    return logits
