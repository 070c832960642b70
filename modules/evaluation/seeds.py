"""The results of one experiment, over its training seeds."""

from collections.abc import Mapping, Sequence
from statistics import mean


def mean_over_seeds(by_seed: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average each result that all seeds have.

    The seeds share their test items, so more of them do not narrow an interval over items. Its ends are averaged too,
    which errs on the wide side: the standard error of a mean is at most the mean of the standard errors.
    """
    shared_keys = [key for key in by_seed[0] if all(key in results for results in by_seed)]
    return {key: mean(results[key] for results in by_seed) for key in shared_keys}
