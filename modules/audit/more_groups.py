"""About how many more groups would decide an undecided verdict, if its estimate stayed where it is.

An interval narrows with the square root of the number of groups. A `growth` is the multiple of the present groups that
is needed, and is infinite where nothing can be said.
"""

import math
from collections.abc import Iterable

from modules.audit.verdicts import MIN_GROUPS, USEFUL_AUC, Cases

MORE_GROUPS = "_more_groups"  # ends the key, after a verdict's


def more_groups(metrics: dict[str, float], growths: dict[str, float], groups: Iterable[str]) -> dict[str, float]:
    """Return the further groups for each verdict in `growths`, unless it is decided or more would not help."""
    group_count = len(set(groups))
    return {
        f"{verdict}{MORE_GROUPS}": math.ceil((growth - 1) * group_count)
        for verdict, growth in growths.items()
        if verdict not in metrics and 1 < growth < math.inf
    }


def growth_to_clear(metrics: dict[str, float], key: str, bar: float) -> float:
    """Return the growth at which an estimate's interval lies wholly on the estimate's side of `bar`."""
    if f"{key}_low" not in metrics or metrics[key] == bar:
        return math.inf
    value = metrics[key]
    nearer_end = metrics[f"{key}_low" if value > bar else f"{key}_high"]
    return ((value - nearer_end) / (value - bar)) ** 2


def growth_for_aucs(metrics: dict[str, float], keys: Iterable[str], cases: Cases, domains: int = 1) -> float:
    """Return the growth at which one of these AUCs fails, or all pass. They need so many large `domains`."""
    measured = [key for key in keys if key in metrics]
    if not measured:
        return growth_to_large_domains(cases, domains)
    if weak := [key for key in measured if metrics[key] < USEFUL_AUC]:
        return min(growth_to_clear(metrics, key, USEFUL_AUC) for key in weak)
    return max(growth_to_clear(metrics, key, 0.5) for key in measured)


def growth_to_large_domains(cases: Cases, domains: int) -> float:
    """Return the growth at which so many domains have enough groups with each label to be scored at all."""
    scarcer = sorted(cases.scarcer_label_groups.values(), reverse=True)[domains - 1 : domains]
    return MIN_GROUPS / scarcer[0] if scarcer and scarcer[0] else math.inf
