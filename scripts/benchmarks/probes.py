"""Logistic probes on every layer for ten labels, by glassfit and by a loop over scikit-learn."""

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

from benchmarks import public_file
from datamodules import InputError
from datamodules.probing import ProbeSet
from datamodules.records import Files
from datamodules.text.reading import read_examples
from modules.backbone.source import DEFAULT_MODEL
from modules.probing import fit_probes, read_states
from modules.sft import SFT


def probes(path: str | None = None, model: str = DEFAULT_MODEL, labels: int = 10) -> dict[str, Any]:
    """Fit on real states, standardised, with C = 1. Each label says whether a row holds a common word.

    Args:
        path: A file of instructions. By default the preferences set under GLASSFIT_TEST_DATA or ../shared/data.
        model: The model.
        labels: How many words.
    """
    if not (path := path or public_file("preferences/instruction-data-with-preference.json")):
        raise InputError("Pass --path a file of instructions.")
    module, texts = SFT(name=model), [" ".join(each.texts) for each in read_examples(Files(), path)]
    words = [dict.fromkeys(re.findall(r"\w+", text.lower())) for text in texts]
    common = [word for word, _ in Counter(word for own in words for word in own).most_common(labels)]
    data = ProbeSet(
        [module.chat.spell(text) for text in texts], {word: [word in own for own in words] for word in common}
    )
    states, [held_out] = read_states(module, data), data.splits()
    fitted, scored = states[:, ~held_out], states[:, held_out]
    known = {word: np.array(values)[~held_out].tolist() for word, values in data.labels.items()}
    truth = np.array([np.array(values)[held_out] for values in data.labels.values()])

    began = time.perf_counter()
    ours = np.array(list(fit_probes(fitted, known).predict(scored).values()))
    middle = time.perf_counter()
    theirs = np.zeros_like(ours)
    # With more threads, NumPy's and SciPy's pools fight over the cores, and the loop takes many times as long.
    with threadpool_limits(1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        for layer, (train, test) in enumerate(zip(fitted.numpy(), scored.numpy(), strict=True)):
            scaler = StandardScaler().fit(train)
            train, test = scaler.transform(train), scaler.transform(test)
            for n, values in enumerate(known.values()):
                theirs[n, layer] = LogisticRegression(max_iter=1000).fit(train, values).predict(test)
    ended = time.perf_counter()
    figures = {
        "glassfit_seconds": middle - began,
        "sklearn_seconds": ended - middle,
        "sklearn_unconverged": len(caught),
        "glassfit_accuracy": (ours == truth[:, None]).mean(),
        "sklearn_accuracy": (theirs == truth[:, None]).mean(),
        "agreement": (ours == theirs).mean(),
        "ratio": (ended - middle) / (middle - began),
    }
    return {"states": list(fitted.shape), "labels": labels} | {name: round(float(x), 4) for name, x in figures.items()}
