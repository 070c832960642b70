"""Running a model's lower blocks once for each batch, while only the weights above them change."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from datamodules.batching import Rows
from modules.backbone.backbone import Backbone
from modules.backbone.masks import takes_trees


class LowerBlocks:
    """The blocks below all of the `changing` weights, with their output for each batch that has been seen.

    There are none if a weight lies outside the blocks, since that may be the embedding. An architecture that is not
    known to take prefix trees has none either, since its blocks may hand on more than their states.
    """

    def __init__(self, backbone: Backbone, changing: Collection[Tensor]) -> None:
        self.backbone = backbone
        blocks = enumerate(backbone.taps.blocks)
        layer_of: dict[Tensor, int] = {weight: layer for layer, block in blocks for weight in block.parameters()}
        self.count = min(layer_of.get(weight, 0) for weight in changing) if takes_trees(backbone.model) else 0
        self._states: dict[tuple[object, ...], Tensor] = {}

    @contextmanager
    def skipped(self, rows: Rows) -> Iterator[None]:
        """Have a pass over these rows begin from the lower blocks' output."""
        if not self.count:
            yield
            return
        key = (rows.input_ids.shape, *(part.cpu().numpy().tobytes() for part in (rows.input_ids, rows.subtree_ends)))
        if key not in self._states:
            with torch.no_grad():
                self._states[key] = self.backbone.states(rows, self.count - 1)
        with self.backbone.taps.skip_to(self.count - 1, self._states[key]):
            yield
