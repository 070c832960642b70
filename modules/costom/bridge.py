"""CoSToM's gradient bridge (Li, Shi and Deng, arXiv 2604.10031).

The encoder is the backbone with its adapter, as far as the read layer. The decoder is the same weights with the adapter
off. It gets placeholders where the dialogue stood, and at the write layer their states become the encoder's. The loss
on its answer flows back through the decoder and across that patch, into the adapter.
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from datamodules.batching import Rows
from datamodules.tom.batches import BridgeRows, PromptBatch, ReplyBatch
from modules.backbone import Backbone, generate
from modules.backbone.head import log_softmax

Method = Literal["zero_shot", "minddial_prompted", "minddial_tuned", "full_lora", "latentqa", "costom"]
UNTRAINED = ("zero_shot", "minddial_prompted")
IN_PLAIN_TEXT = (*UNTRAINED, "minddial_tuned")  # the decoder reads the dialogue itself
ENCODER_LEARNS = ("costom", "full_lora")


@dataclass(frozen=True)
class Bridge:
    """The paper's baselines differ from it in which side has an adapter, and in whether anything is patched."""

    backbone: Backbone
    read_layer: int
    write_layer: int
    trained: bool = True  # False leaves all adapters off, which is how training starts
    method: Method = "costom"
    states: Tensor | None = None  # the encoder's, for the next batch, if they have been read already

    @property
    def text_reader(self) -> "Bridge":
        """The untuned model, which reads the dialogue itself."""
        return replace(self, method="zero_shot", trained=False)

    def log_probs(self, batch: ReplyBatch) -> Tensor:
        """Return the decoder's log-probability of each reply token, [reply tokens]."""
        rows, patch = self._patch(batch.rows)
        with patch, self.decoder():
            return self.backbone.log_probs(rows, batch.targets)

    def log_distributions(self, batch: ReplyBatch) -> Tensor:
        """Return the decoder's log-probabilities over the vocabulary at the targets' slots, [slots, vocabulary]."""
        rows, patch = self._patch(batch.rows)
        with patch, self.decoder():
            return log_softmax(self.backbone.logits(rows, batch.targets.slots))

    def generate(self, batch: PromptBatch, limits: Sequence[int], stop_ids: Collection[int]) -> list[list[int]]:
        rows, patch = self._patch(batch.rows)
        with self.decoder():
            return generate(self.backbone, rows, batch.tips, limits, stop_ids, on_prompt=patch)

    def encoder(self) -> AbstractContextManager[None]:
        return self.backbone.adapter(on=self.trained and self.method in ENCODER_LEARNS)

    def decoder(self) -> AbstractContextManager[None]:
        if self.trained and self.method == "full_lora":
            return self.backbone.second_adapter()
        return self.backbone.adapter(on=self.trained and self.method in ("latentqa", "minddial_tuned"))

    def _patch(self, rows: BridgeRows) -> tuple[Rows, AbstractContextManager[None]]:
        """Run the encoder now. Returns the decoder's rows, and the tap that hands it the states."""
        if self.method in IN_PLAIN_TEXT:
            blanked = rows.decoder.input_ids
            words = rows.encoder.input_ids.flatten()[rows.sources]
            filled = blanked.flatten().index_put((rows.placeholders,), words).view_as(blanked)
            return replace(rows.decoder, input_ids=filled), nullcontext()
        with self.encoder():
            states = self.backbone.states(rows.encoder, self.read_layer) if self.states is None else self.states
        patch = self.backbone.taps.replace(self.write_layer, rows.placeholders, states.flatten(0, 1)[rows.sources])
        return rows.decoder, patch
