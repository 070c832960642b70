"""The LightningModule that trains and scores the bridge."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from datamodules import InputError
from datamodules.batching import Share
from datamodules.errors import setting
from datamodules.tom import ToMDataModule
from datamodules.tom.batches import Exam, Quiz, ReplyBatch
from datamodules.tom.contexts import usual_questions
from modules.backbone.export_settings import write_settings
from modules.costom.answering import answer_quiz
from modules.costom.bridge import UNTRAINED, Bridge, Method
from modules.costom.scoring import Answered, Scorecard, score_answers
from modules.costom.settings import resolve_bridge_settings
from modules.loss import Loss
from modules.ranks import gather_in_order
from modules.training.tuner import Tuner


class CoSToM(Tuner):
    """An encoder's adapter, trained on the loss of a frozen decoder that sees the dialogue only through its states.

    Args:
        read_layer: The encoder's last block, counted from 0. Blocks up to it get the adapter. By default an export's
            own, or else 4.
        write_layer: The decoder's block whose output is patched. By default an export's own, or else 0.
        method: The bridge, or one of the paper's baselines. By default an export's own, or else `costom`.
    """

    recipe = "costom"
    mergeable = False  # the decoder runs with the adapter off

    def __init__(
        self, read_layer: int | None = None, write_layer: int | None = None, method: Method | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.settings = resolve_bridge_settings(self.source, self.hparams["name"], method, read_layer, write_layer)
        if self.tuning == "full":
            raise InputError(
                f"The bridge's decoder is the frozen model, so {setting('model.tuning')} must be lora or qlora."
            )
        self.method = self.settings.method
        self.read_layer = self.settings.read_layer
        self.write_layer = self.settings.write_layer
        # How the training data asked after each mental state.
        self.questions: dict[str, str] = self.source.settings.get("questions", {})
        self.scorecard: Scorecard | None = None  # of the latest `validate` or `test`
        self._answers: list[list[Answered]] = []

    @property
    def bridge(self) -> Bridge:
        return Bridge(self.backbone, self.read_layer, self.write_layer, method=self.method)

    @property
    def last_adapted_layer(self) -> int:
        return self.settings.last_adapted_layer

    def export_settings(self) -> dict[str, Any]:
        layers = {"read_layer": self.read_layer, "write_layer": self.write_layer}
        return super().export_settings() | layers | {"method": self.method}

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.method in UNTRAINED:
            raise InputError(f"{self.method} has nothing to train. Use it with test, generate or chat.")
        if stage == "fit" and isinstance(data := getattr(self.trainer, "datamodule", None), ToMDataModule):
            self.questions = usual_questions(data.scenes["train"])

    def load_backbone(self, dtype: torch.dtype) -> None:
        super().load_backbone(dtype)
        if self.method == "full_lora":
            self.backbone.add_second_adapter(self.source.adapter or self.new_adapter(self.source.depth - 1))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["questions"] = self.questions

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.questions = checkpoint.get("questions", {})

    def export(self, folder: Path, state: Mapping[str, Tensor] | None = None) -> None:
        super().export(folder, state)
        write_settings(folder, self.export_settings() | {"questions": self.questions})

    def loss(self, batch: ReplyBatch) -> Loss:
        """Return the cross-entropy on each answer's tokens, and on the token that ends it."""
        log_probs = self.bridge.log_probs(batch)
        return Loss(-log_probs.sum(), len(log_probs))

    def validation_step(self, share: Share[Exam]) -> None:
        exam = share.batch
        if exam.answers:
            self.evaluate_loss(exam.answers, share.size)
        if exam.quiz:
            answers = answer_quiz(self.bridge, exam.quiz, self.chat)
            controls = {"untrained": (replace(self.bridge, trained=False), exam.quiz)}
            if exam.swapped:
                controls["swapped"] = (self.bridge, exam.swapped)
            for name, (bridge, quiz) in controls.items():
                for answer, control in zip(answers, answer_quiz(bridge, quiz, self.chat), strict=True):
                    answer.controls[name] = control.answer
            self._answers.append([] if share.filler else answers)

    def test_step(self, share: Share[Exam]) -> None:
        self.validation_step(share)

    def predict_step(self, share: Share[Quiz]) -> list[Answered]:
        answers = answer_quiz(self.bridge, share.batch, self.chat)
        return [] if share.filler else answers

    def on_validation_epoch_end(self) -> None:
        self._score("val")

    def on_test_epoch_end(self) -> None:
        self._score("test")

    def _score(self, split: str) -> None:
        self.log_evaluated_loss(split)
        batches = self._answers
        self._answers = []
        if batches:
            training = self.trainer.datamodule.scenes["train"]  # type: ignore[attr-defined]
            self.scorecard = score_answers(gather_in_order(batches), training)
            self.log_dict(self.scorecard.results(split), sync_dist=True, reduce_fx="max")
