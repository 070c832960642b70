"""The LightningModule that trains and scores the bridge."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from datamodules import InputError
from datamodules.batching import Share
from datamodules.errors import setting
from datamodules.tom import ToMDataModule
from datamodules.tom.batches import Quiz, ReplyBatch
from datamodules.tom.exams import Exam, SpeechBatch
from datamodules.tom.lessons import LessonBatch
from datamodules.tom.questions import usual_questions
from modules.backbone.export_settings import write_settings
from modules.costom.answering import answer_exam, answer_quiz
from modules.costom.bridge import UNTRAINED, Bridge, Method
from modules.costom.loss import answer_loss, lesson_loss, resolve_loss_weights
from modules.costom.scoring import Answered, Scorecard, score_answers
from modules.costom.settings import resolve_bridge_settings
from modules.costom.speech import SpeechCard, SpeechSample, score_speech, speak_beside_reader
from modules.loss import Loss
from modules.ranks import gather_in_order
from modules.training.tuner import Tuner


class CoSToM(Tuner):
    """An encoder's adapter, trained on the loss of a frozen decoder that sees the dialogue only through its states.

    Args:
        read_layer: The encoder's last block, counted from 0. Blocks up to it get the adapter. By default an export's
            own, or else the last of the lower half.
        write_layer: The decoder's block whose output is patched. By default an export's own, or else the one at 15% of
            the depth, and no later than the read layer.
        method: The bridge, or one of the paper's baselines. By default an export's own, or else `costom`.
        anchor: The weight of the KL divergence from the untuned model that reads the text, on one turn of each
            conversation. It keeps the bridge speaking. 0 is the paper's loss. By default an export's own, or else 3.
        contrast: The weight of the right answer against the other choices, and against its twin's. By default an
            export's own, or else 3, or with no anchor 0.
        turns: The weight of the cross-entropy on next turns: those that fit the partner, where the labels tell which
            do, or else real ones. By default an export's own, or else 0.1, or with no anchor 0.
    """

    recipe = "costom"
    mergeable = False  # the decoder runs with the adapter off
    writes_replies = False
    lora_defaults: ClassVar = {"lora_rank": 32, "lora_alpha": 64.0}

    def __init__(
        self,
        read_layer: int | None = None,
        write_layer: int | None = None,
        method: Method | None = None,
        anchor: float | None = None,
        contrast: float | None = None,
        turns: float | None = None,
        **kwargs: Any,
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
        self.loss_weights = resolve_loss_weights(self.source, anchor, contrast, turns)
        self.hparams.update(asdict(self.loss_weights))
        # How the training data asked after each mental state.
        self.questions: dict[str, str] = self.source.settings.get("questions", {})
        self.scorecard: Scorecard | None = None  # of the latest `validate` or `test`
        self.speech_card: SpeechCard | None = None  # likewise
        self._answers: list[list[Answered]] = []
        self._turns: list[list[SpeechSample]] = []

    @property
    def bridge(self) -> Bridge:
        return Bridge(self.backbone, self.read_layer, self.write_layer, method=self.method)

    @property
    def last_adapted_layer(self) -> int:
        return self.settings.last_adapted_layer

    def export_settings(self) -> dict[str, Any]:
        layers = {"read_layer": self.read_layer, "write_layer": self.write_layer}
        return super().export_settings() | layers | {"method": self.method}

    def resolved_settings(self) -> dict[str, Any]:
        return super().resolved_settings() | asdict(self.loss_weights)

    @classmethod
    def settings_in(cls, checkpoint: dict[str, Any]) -> dict[str, Any]:
        settings = {"anchor": 0.0} | super().settings_in(checkpoint)  # format version 1 had the paper's loss alone
        return settings | {name: checkpoint["glassfit"][name] for name in ("read_layer", "write_layer")}

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.method in UNTRAINED:
            raise InputError(f"{self.method} has nothing to train. Use it with test, generate or chat.")
        if stage == "fit" and isinstance(data := getattr(self.trainer, "datamodule", None), ToMDataModule):
            self.questions = usual_questions(data.scenes["train"])
            data.teach(self.loss_weights.loss_inputs)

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
        write_settings(folder, self.export_settings() | asdict(self.loss_weights) | {"questions": self.questions})

    def loss(self, batch: ReplyBatch) -> Loss:
        """Return the whole loss on a training batch, and that on the answers alone on any other."""
        if isinstance(batch, LessonBatch):
            return lesson_loss(self.bridge, batch, self.loss_weights)
        return answer_loss(self.bridge, batch)

    def validation_step(self, share: Share[Exam | SpeechBatch], batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        batch = share.batch
        if isinstance(batch, SpeechBatch):
            turns = speak_beside_reader(self.bridge, batch, self.chat)
            self._turns.append([] if share.filler else turns)
            return
        if batch.answers:
            self.evaluate_loss(batch.answers, share.size)
        if batch.quiz:
            answers = answer_exam(self.bridge, batch, self.chat)
            self._answers.append([] if share.filler else answers)

    def test_step(self, share: Share[Exam | SpeechBatch], batch_idx: int = 0, dataloader_idx: int = 0) -> None:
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
        answers, self._answers = self._answers, []
        turns, self._turns = self._turns, []
        if not answers:
            return
        training = self.trainer.datamodule.scenes["train"]  # type: ignore[attr-defined]
        self.scorecard = score_answers(gather_in_order(answers), training)
        results = self.scorecard.results(split)
        self.speech_card = score_speech(gather_in_order(turns), [*training, *self.scorecard.scenes]) if turns else None
        if self.speech_card:
            results |= self.speech_card.results(f"{split}/speech")
        self.log_dict(results, sync_dist=True, reduce_fx="max")
