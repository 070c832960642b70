"""Training, validation and test sets that keep each group (a conversation, a story, a problem) on one side."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeVar

from datamodules.errors import InputError, require_at_least, setting

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
STAGE_SPLITS: dict[str, Split] = {"fit": "train", "validate": "val", "test": "test"}
SplitVersion = Literal[1, 2]
T = TypeVar("T")


def check_fractions(val_fraction: float, test_fraction: float) -> None:
    """Refuse fractions for validation and testing that cannot be held out."""
    require_at_least(0, "data", val_fraction=val_fraction, test_fraction=test_fraction)
    if val_fraction + test_fraction > 1:
        raise InputError(f"{setting('data.val_fraction')} and {setting('data.test_fraction')} add up to more than 1.")


def draw_sides(groups: Iterable[str], val_fraction: float, test_fraction: float, seed: int) -> dict[str, Split]:
    """Deal the groups out at random, whatever their order. A fraction above zero gets at least one while any remain."""
    check_fractions(val_fraction, test_fraction)
    order = sorted(set(groups))
    random.Random(seed).shuffle(order)
    val, test = (max(round(share * len(order)), share > 0) for share in (val_fraction, test_fraction))
    return {
        group: "test" if index < test else "val" if index < test + val else "train" for index, group in enumerate(order)
    }


def divide(items: Iterable[T], group: Callable[[T], str], sides: Mapping[str, Split]) -> dict[Split, list[T]]:
    """Sort items into splits, by the side that each one's group is on."""
    divided: dict[Split, list[T]] = {split: [] for split in SPLITS}
    for item in items:
        if group(item) not in sides:
            raise InputError(
                f"The file at {setting('data.split_path')} does not list {group(item)!r}. Add it to one side."
            )
        divided[sides[group(item)]].append(item)
    return divided
