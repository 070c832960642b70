"""Time logistic probes on every layer for ten labels, against our own loop over scikit-learn."""

import re
import time
import warnings
from collections import Counter
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks.inputs import read_instructions
from datamodules.probing import ProbeSet
from modules.backbone.source import DEFAULT_MODEL
from modules.probing import fit_probes, read_states
from modules.sft import SFT


def probes(path: str | None = None, model: str = DEFAULT_MODEL, labels: int = 10) -> dict[str, Any]:
    """Fit probes on a real model's states, standardised, with C = 1. Each label says whether a row holds a common word.

    Args:
        path: A file of instructions. By default the preferences set under GLASSFIT_TEST_DATA.
        model: A hub id or a local folder.
        labels: How many of the commonest words to probe for.
    """
    texts = [" ".join(example.texts) for example in read_instructions(path)]
    module = SFT(name=model)
    data = ProbeSet([module.chat.spell(text) for text in texts], _label_common_words(texts, labels))
    states = read_states(module, data)
    [held_out] = data.splits()
    train_states = states[:, ~held_out]
    test_states = states[:, held_out]
    train_labels = {word: np.array(column)[~held_out].tolist() for word, column in data.labels.items()}
    test_labels = np.array([np.array(column)[held_out] for column in data.labels.values()])

    began = time.perf_counter()
    predictions = np.array(list(fit_probes(train_states, train_labels).predict(test_states).values()))
    seconds = time.perf_counter() - began

    began = time.perf_counter()
    sklearn_predictions, unconverged = _predict_with_sklearn(train_states, train_labels, test_states)
    sklearn_seconds = time.perf_counter() - began

    metrics = {
        "glassfit_seconds": seconds,
        "sklearn_seconds": sklearn_seconds,
        "sklearn_unconverged": unconverged,
        "glassfit_accuracy": (predictions == test_labels[:, None]).mean(),
        "sklearn_accuracy": (sklearn_predictions == test_labels[:, None]).mean(),
        "agreement": (predictions == sklearn_predictions).mean(),
        "ratio": sklearn_seconds / seconds,
    }
    rounded = {name: round(float(metric), 4) for name, metric in metrics.items()}
    return {"states": list(train_states.shape), "labels": labels} | rounded


def _label_common_words(texts: list[str], count: int) -> dict[str, list[bool]]:
    """Return, for each of the words that most texts hold, whether each text holds it."""
    vocabularies = [list(dict.fromkeys(re.findall(r"\w+", text.lower()))) for text in texts]  # ordered, to break ties
    text_counts: Counter[str] = Counter()
    for vocabulary in vocabularies:
        text_counts.update(vocabulary)
    labels = {}
    for word, _ in text_counts.most_common(count):
        labels[word] = [word in vocabulary for vocabulary in vocabularies]
    return labels


def _predict_with_sklearn(
    train_states: Tensor, train_labels: dict[str, list[bool]], test_states: Tensor
) -> tuple[np.ndarray, int]:
    """Return predictions of the shape [labels, layers, examples], and how many fits did not converge."""
    layers, examples, _ = test_states.shape
    predictions = np.zeros((len(train_labels), layers, examples), dtype=bool)
    # With more threads, NumPy's and SciPy's pools fight over the cores, and the loop takes many times as long.
    with threadpool_limits(1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        for layer in range(layers):
            scaler = StandardScaler().fit(train_states[layer].numpy())
            train = scaler.transform(train_states[layer].numpy())
            test = scaler.transform(test_states[layer].numpy())
            for label, column in enumerate(train_labels.values()):
                predictions[label, layer] = LogisticRegression(max_iter=1000).fit(train, column).predict(test)
    return predictions, len(caught)
