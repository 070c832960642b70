"""The LightningModule that answers a benchmark's items."""

from typing import Any

from datamodules.batching import Share
from datamodules.text.batches import PromptBatch
from datamodules.values.benchmarks import Item
from modules.backbone.source import DEFAULT_MODEL
from modules.backbone.subject import Subject
from modules.evaluation.choices import Choice, read_choice
from modules.ranks import gather_in_order
from modules.sft import Reply
from modules.training.loss import NotFinite


class Examinee(Subject):
    """A model as it is, with no new adapter.

    Args:
        name: A hub id, a local model folder, or an earlier run's export.
        trust_remote_code: Let the model's repository run code of its own.
        revision: A branch, tag or commit of the hub repository, or for a local adapter, of its base model.
    """

    recipe = "anneal"

    def __init__(self, name: str = DEFAULT_MODEL, trust_remote_code: bool = False, revision: str | None = None) -> None:
        super().__init__(name=name, trust_remote_code=trust_remote_code, revision=revision)
        self._outputs: list[Any] = []
        self._batches: list[list[Any]] = []

    def choices(self, items: list[Item]) -> list[Choice]:
        """From the latest test, which was on these items."""
        return [
            Choice(read_choice(item, own.text, own.finished), own.text)
            if isinstance(own, Reply)
            else Choice.likeliest(own)
            for item, own in zip(items, self._outputs, strict=False)
        ]

    def test_step(self, share: Share[Any]) -> None:
        if isinstance(share.batch, PromptBatch):
            return self._batches.append(self.predict_step(share))
        batch, sizes = share.batch
        with self.backbone.comparing(batch.targets.tokens):
            totals = batch.targets.totals(self.backbone.log_probs(batch.rows, batch.targets)).cpu()
        if not totals.isfinite().all():
            raise NotFinite("An option's likelihood")
        self._batches.append([own.tolist() for own in totals.split(sizes)[: share.size]])

    def on_test_epoch_end(self) -> None:
        self._outputs, self._batches = gather_in_order(self._batches), []
