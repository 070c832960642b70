"""The LightningModule that answers a benchmark's items, so that a trainer can divide them over ranks."""

from typing import Any

from lightning import LightningModule

from datamodules.batching import ChatFormat, Share
from datamodules.errors import InputError
from datamodules.text.batches import PromptBatch
from datamodules.values.benchmarks import Item
from modules.backbone import ModelSource
from modules.backbone.placement import weight_dtype
from modules.backbone.replies import Reply, write_replies
from modules.backbone.source import DEFAULT_MODEL
from modules.backbone.subject import Subject
from modules.evaluation.choices import Choice, read_choice
from modules.ranks import gather_in_order
from modules.training.loss import NotFinite

_Answer = Reply | list[float]  # what the model wrote, or each option's log-probability in each rotation


class BenchmarkScorer(LightningModule):
    """Answers multiple-choice items with a frozen model.

    Args:
        name: A hub id, a local model folder, or an earlier run's export.
        trust_remote_code: Let the model's repository run code of its own.
        revision: A branch, tag or commit of the hub repository, or for a local adapter, of its base model.
    """

    recipe = "anneal"

    def __init__(self, name: str = DEFAULT_MODEL, trust_remote_code: bool = False, revision: str | None = None) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.subject = Subject(name=name, trust_remote_code=trust_remote_code, revision=revision)
        self._answers_by_batch: list[list[_Answer]] = []
        self._answers: list[_Answer] = []

    @property
    def source(self) -> ModelSource:
        return self.subject.source

    @property
    def chat(self) -> ChatFormat:
        return self.subject.chat

    @classmethod
    def settings_in(cls, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Refuse a checkpoint: this module trains nothing, and so has none."""
        raise InputError("The checkpoint is another recipe's. Run `export` on it there, and score the export.")

    def resolved_settings(self) -> dict[str, Any]:
        """Return the defaults that were chosen at run time, for config.yaml. A scorer chooses none."""
        return {}

    def configure_model(self) -> None:
        self.subject.load_for_trainer(weight_dtype(self.trainer.precision))

    def choices(self, items: list[Item]) -> list[Choice]:
        """Return the model's choice for each of the items of the latest test."""
        return [
            Choice(read_choice(item, answer.text, answer.finished), answer.text)
            if isinstance(answer, Reply)
            else Choice.likeliest(item, answer)
            for item, answer in zip(items, self._answers, strict=False)
        ]

    def test_step(self, share: Share[Any]) -> None:
        backbone = self.subject.backbone
        if isinstance(share.batch, PromptBatch):
            self._answers_by_batch.append([*write_replies(backbone, self.chat, share)])
            return
        batch, option_counts = share.batch
        with backbone.comparing(batch.targets.tokens):
            totals = batch.targets.totals(backbone.log_probs(batch.rows, batch.targets)).cpu()
        if not totals.isfinite().all():
            raise NotFinite("An option's likelihood")
        self._answers_by_batch.append([options.tolist() for options in totals.split(option_counts)[: share.size]])

    def on_test_epoch_end(self) -> None:
        self._answers = gather_in_order(self._answers_by_batch)
        self._answers_by_batch = []
