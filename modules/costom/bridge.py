"""CoSToM's gradient bridge (Li, Shi and Deng, arXiv 2604.10031).

The encoder is the backbone with its adapter, as far as the read layer. The decoder is the same weights with the adapter
off. It gets placeholders where the dialogue stood, and at the write layer their states become the encoder's. The loss
on its answer flows back through the decoder and across that patch, into the adapter.
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import Tensor

from datamodules.tom.batches import BridgeRows, PromptBatch, ReplyBatch
from modules.backbone import Backbone, generate


@dataclass(frozen=True)
class Bridge:
    backbone: Backbone
    read_layer: int
    write_layer: int
    trained: bool = True  # False leaves the adapter off in the encoder too, which is how training starts

    def log_probs(self, batch: ReplyBatch) -> Tensor:
        """[reply tokens]"""
        with self._patch(batch.rows), self.backbone.adapter(on=False):
            return self.backbone.log_probs(batch.rows.decoder, batch.targets)

    def generate(self, batch: PromptBatch, limits: Sequence[int], stop_ids: Collection[int]) -> list[list[int]]:
        patch = self._patch(batch.rows)
        with self.backbone.adapter(on=False):
            return generate(self.backbone, batch.rows.decoder, batch.tips, limits, stop_ids, on_prompt=patch)

    def _patch(self, rows: BridgeRows) -> AbstractContextManager[None]:
        """Run the encoder now, and return the tap that hands its states to the decoder."""
        with self.backbone.adapter(on=self.trained):
            states = self.backbone.states(rows.encoder, self.read_layer)
        return self.backbone.taps.replace(self.write_layer, rows.placeholders, states.flatten(0, 1)[rows.sources])
