"""The columns in which a row of text is cached: its one side, or the two sides of a pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow

from datamodules.text.cache.table import CachedRow
from datamodules.text.encoding import Encoded

Sides = tuple[Encoded, ...]
SIDE_COLUMNS = {
    "ids": pyarrow.list_(pyarrow.list_(pyarrow.int32())),
    "is_trained": pyarrow.list_(pyarrow.list_(pyarrow.bool_())),  # a bit for each token
}


def sides_to_cells(sides: Sequence[Encoded]) -> dict[str, Any]:
    return {"ids": [side.ids for side in sides], "is_trained": [side.is_trained for side in sides]}


def sides_from_row(row: CachedRow) -> Sides:
    sides = []
    for ids, is_trained in zip(row["ids"], row["is_trained"], strict=True):
        trained = np.flatnonzero(is_trained.values.to_numpy(zero_copy_only=False))
        sides.append(Encoded(np.array(ids.values), trained.astype(np.int32)))
    return tuple(sides)
