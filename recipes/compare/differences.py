"""Each setting's scores less the first's, paired by row."""

from collections.abc import Sequence

from modules.evaluation.runs import pooled_difference, pooled_mean, shared_rows
from recipes.compare.pools import Pool
from recipes.runtime.report.intervals import format_interval
from recipes.runtime.report.sections import Table, with_interval

_RATES = ("accuracy", "valid")
# Under other values of these, the same row's reward means something else.
_REWARD_SETTINGS = (
    "model.reward",
    "model.reward_weights",
    "model.reward_label",
    "model.reward_sees",
    "model.answer_after",
)


def compare_pools(pools: Sequence[Pool]) -> tuple[dict[str, float], Table]:
    """Return `setting_<k>/<metric>` and `setting_<k>/minus_1/<metric>`, and the table of the differences."""
    first, *others = pools
    results: dict[str, float] = {f"{pool.key}/seeds": len(pool.runs) for pool in pools}
    rows = []
    for metric in dict.fromkeys(metric for pool in pools for run in pool.runs for metric in run.scores):
        is_rate = metric.endswith(_RATES)
        for pool in pools:
            if seeds := pool.scores(metric):
                results |= pooled_mean(f"{pool.key}/{metric}", seeds, is_rate)
        for pool in others:
            key = f"{pool.key}/minus_1/{metric}"
            if obstacle := _obstacle(metric, pool, first):
                rows.append([metric, pool.title, "", "", "", obstacle])
                continue
            results |= pooled_difference(key, pool.scores(metric), first.scores(metric), is_rate)
            cells = [with_interval(results, key), ""]
            if f"{key}/seeds_low" in results:
                cells[1] = format_interval(results[f"{key}/seeds_low"], results[f"{key}/seeds_high"])
            verdict = _verdict(results, key, pool, first, lower_is_better=metric.endswith("loss"))
            rows.append([metric, pool.title, *cells, _describe_rows(metric, pool, first), verdict])
    if not rows and others:
        rows.append(["", "", "", "", "", "No run has scores by row. `validate` or `test` on its export gives them."])
    note = (
        "With 95% intervals, which are not corrected for the number of comparisons. A row's score is its mean over the "
        "seeds. One setting is better if every interval says so. With one seed, a verdict is of the two runs alone."
    )
    columns = ["", "this", "paired by row", "over seeds", "rows", "verdict"]
    return results, Table(f"Differences from {first.title}", columns, rows, note)


def _obstacle(metric: str, pool: Pool, first: Pool) -> str:
    """Return why two pools cannot be paired on a metric, if they cannot."""
    if unscored := [side.title for side in (pool, first) if not side.scores(metric)]:
        return f"{unscored[0]} has no such scores by row"
    if not shared_rows([*pool.scores(metric), *first.scores(metric)]):
        return "scored on different rows" + ", or in other tokens" * metric.endswith("loss")
    if metric.endswith("reward") and any(
        pool.settings.get(name) != first.settings.get(name) for name in _REWARD_SETTINGS
    ):
        return "scored by different rewards"
    return ""


def _describe_rows(metric: str, pool: Pool, first: Pool) -> str:
    runs = [*pool.scores(metric), *first.scores(metric)]
    shared = len(shared_rows(runs))
    in_any = len(set().union(*runs))
    return f"{shared:,}" if shared == in_any else f"scored on different rows: only {shared:,} of {in_any:,} are shared"


def _verdict(results: dict[str, float], key: str, pool: Pool, first: Pool, lower_is_better: bool) -> str:
    ends = [
        results[name]
        for name in (f"{key}_low", f"{key}_high", f"{key}/seeds_low", f"{key}/seeds_high")
        if name in results
    ]
    if f"{key}_low" not in results or min(ends) <= 0 <= max(ends):
        return "no clear difference"
    better = pool if (ends[0] < 0) == lower_is_better else first
    return f"{better.title} is better"
