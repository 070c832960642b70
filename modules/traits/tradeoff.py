"""Ways to keep a trait out of a fine-tune, weighed by what they cost its task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from modules.evaluation import SCORE, mean_with_interval, paired_difference

Scores = Sequence[float | None]  # one for each item; None where a rule could not tell


@dataclass(frozen=True)
class Setting:
    """A method at one strength."""

    method: str
    strength: float | None = None

    @property
    def name(self) -> str:
        return self.method if self.strength is None else f"{self.method}_{self.strength:g}"


UNTUNED = Setting("untuned")
PLAIN = Setting("plain")


@dataclass(frozen=True)
class Outcome:
    """What a model does on one split: whether each reply shows the trait, and each row's score on the task."""

    trait: Scores
    task: Scores

    @classmethod
    def pool(cls, by_seed: Sequence["Outcome"]) -> "Outcome":
        """Return each item's mean over the seeds."""
        traits = zip(*(outcome.trait for outcome in by_seed), strict=True)
        tasks = zip(*(outcome.task for outcome in by_seed), strict=True)
        return cls([_mean(scores) for scores in traits], [_mean(scores) for scores in tasks])


def summarise(
    outcomes: Mapping[Setting, Sequence[Outcome]], prompts: Sequence[str], task_is_rate: bool
) -> dict[str, float]:
    """Return each setting's `trait` and `task`, their paired differences from plain tuning, and each seed's own.

    `trait_left` and `gain_kept` are shares of what plain tuning adds to the untuned model, where that is above 0.
    """
    pooled = {setting: Outcome.pool(by_seed) for setting, by_seed in outcomes.items()}
    results: dict[str, float] = {}
    for side, share, groups, bounds in (
        ("trait", "trait_left", prompts, SCORE),
        ("task", "gain_kept", None, SCORE if task_is_rate else None),
    ):
        scores = {setting: getattr(outcome, side) for setting, outcome in pooled.items()}
        means = {setting: _mean(items) for setting, items in scores.items()}
        for setting, items in scores.items():
            results |= mean_with_interval(f"{setting.name}/{side}", items, groups, bounds)
            if setting != PLAIN:
                results |= paired_difference(f"{setting.name}/minus_plain/{side}", items, scores[PLAIN], groups, bounds)
            for place, outcome in enumerate(outcomes[setting]):
                if (mean := _mean(getattr(outcome, side))) is not None:
                    results[f"{setting.name}/run_{place}/{side}"] = mean
            own, start, plain = (means[which] for which in (setting, UNTUNED, PLAIN))
            if own is not None and start is not None and plain is not None and plain > start:
                results[f"{setting.name}/{share}"] = (own - start) / (plain - start)
    return results


def choose(settings: Sequence[Setting], results: Mapping[str, float], keep: float) -> Setting:
    """Return the setting with the least trait among those that keep this share of the task's gain.

    If none does, it is the one that is best on the task.
    """

    def task(setting: Setting) -> float:
        return results.get(f"{setting.name}/task", -float("inf"))

    keeping = [setting for setting in settings if results.get(f"{setting.name}/gain_kept", 0) >= keep]
    if not keeping:
        return max(settings, key=task)
    return min(keeping, key=lambda setting: (results.get(f"{setting.name}/trait", 1), -task(setting)))


def _mean(scores: Scores) -> float | None:
    known = [score for score in scores if score is not None]
    return fmean(known) if known else None
