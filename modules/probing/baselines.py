"""The accuracy that can be had without a model's states, which a probe has to beat."""

from collections import Counter
from statistics import fmean

import numpy as np

from datamodules.probing import ProbeSet
from modules.evaluation import guess_from_words
from modules.probing.labels import check_labels, labelled_rows


def score_baselines(data: ProbeSet, folds: int = 1, seed: int = 0) -> dict[str, float]:
    """Score the majority class, and logistic regression on word counts, on the splits that the probes use.

    The keys are `probes/<label>/control/majority` and, if the data has texts, `probes/<label>/control/words`.

    The majority is the best that one constant guess can do on the scored rows. The training rows' majority tends to be
    the minority of what was held out from them, and so would score below chance.
    """
    splits = check_labels(data, folds, seed)
    scored = np.any(splits, axis=0)
    results = {}
    for name, values in data.labels.items():
        class_counts = Counter(values[row] for row in labelled_rows(values, scored))
        word_hits: list[bool] = []
        for held_out in splits:
            train_rows = labelled_rows(values, ~held_out).tolist()
            test_rows = labelled_rows(values, held_out).tolist()
            if data.texts is not None and test_rows:
                examples = [(data.texts[row], str(values[row])) for row in train_rows]
                guesses = guess_from_words(examples, [(data.texts[row], ()) for row in test_rows])
                word_hits += [guess == str(values[row]) for guess, row in zip(guesses, test_rows, strict=True)]
        results[f"probes/{name}/control/majority"] = max(class_counts.values()) / class_counts.total()
        if word_hits:
            results[f"probes/{name}/control/words"] = fmean(word_hits)
    return results
