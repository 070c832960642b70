"""Runs that differ only by their seed, taken as one setting."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonpath, relpath
from typing import Any

from modules.evaluation.runs import Scored
from recipes.compare.stored_run import StoredRun

SEED = "seed_everything"


@dataclass(frozen=True)
class Pool:
    """The runs of one setting. `key` begins its results' names, and `title` stands for it in the report."""

    key: str
    title: str
    runs: list[StoredRun]

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings | {SEED: [run.settings.get(SEED) for run in self.runs]}

    def scores(self, metric: str) -> list[Scored]:
        """Return the scores by row of each run that has them."""
        return [run.scores[metric] for run in self.runs if metric in run.scores]


def pool_by_settings(runs: Sequence[StoredRun]) -> list[Pool]:
    """Pool the runs, in the order of their first appearance.

    A second run with the same seed is no further evidence on the setting, and so stands alone. So does a run that has
    not finished.
    """
    pools: list[list[StoredRun]] = []
    for run in runs:
        pool = next((pool for pool in pools if all(_differ_by_seed_alone(run, other) for other in pool)), None)
        if pool:
            pool.append(run)
        else:
            pools.append([run])
    parent = commonpath([run.path.parent for run in runs])
    return [Pool(f"setting_{number}", _title(pool, parent), pool) for number, pool in enumerate(pools, 1)]


def _differ_by_seed_alone(first: StoredRun, second: StoredRun) -> bool:
    names = first.settings.keys() | second.settings.keys()
    differing = {name for name in names if first.settings.get(name) != second.settings.get(name)}
    return differing == {SEED} and bool(first.results and second.results)


def _title(runs: Sequence[StoredRun], parent: str) -> str:
    name = relpath(runs[0].path, parent)
    if not runs[0].results:
        return f"{name} (not finished)"
    return name if len(runs) == 1 else f"{name} ({len(runs)} seeds)"
