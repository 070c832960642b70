"""The log-probabilities of pairs under a model, and a store of the reference's for full tuning."""

from collections.abc import Iterable

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from datamodules.dpo.batches import PairBatch
from modules.backbone import Backbone
from modules.ranks import gather_in_order


def pair_log_probs(backbone: Backbone, batch: PairBatch) -> Tensor:
    """Return the log-probability of each reply as a whole, [pairs, 2]."""
    targets = batch.text.targets
    return targets.totals(backbone.log_probs(batch.text.rows, targets)).view(-1, 2)


class StoredLogProbs:
    """A model's log-probabilities of pairs, kept so that the model need not be."""

    def __init__(self) -> None:
        self._by_key: dict[str, list[float]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._by_key

    def of(self, batch: PairBatch) -> Tensor:
        """Return what `pair_log_probs` gave for a batch's pairs, on the batch's device."""
        return torch.tensor([self._by_key[key] for key in batch.keys], device=batch.text.targets.tokens.device)

    @torch.no_grad()
    def add(self, backbone: Backbone, own_batches: Iterable[PairBatch]) -> None:
        """Score this rank's batches with an unsharded model, and keep those of all ranks, which call this together."""
        scored: list[tuple[str, list[float]]] = []
        for batch in own_batches:
            log_probs = pair_log_probs(backbone, move_data_to_device(batch, backbone.model.device))
            scored += zip(batch.keys, log_probs.tolist(), strict=True)
        self._by_key |= dict(gather_in_order([scored]))
