"""The LightningModule that learns plans, writes them and ranks actions."""

from typing import Any

from datamodules import InputError
from datamodules.batching import Share
from datamodules.errors import setting
from datamodules.planning.datamodule import Exam, SeededPrompts
from datamodules.planning.text import StateCoT
from datamodules.text.batches import PromptBatch
from modules.backbone import ModelSource
from modules.backbone.generation import Sampler
from modules.backbone.replies import write_replies
from modules.plansformer.scratch import SCRATCH, ScratchSource
from modules.ranks import gather_in_order
from modules.sft import SFT, Reply
from modules.training.tuner import Optimizer

Examined = tuple[Reply, list[float]]  # a plan, and the candidates' log-probabilities


class Plansformer(SFT):
    """A language model that is fine-tuned, or trained from scratch, to write plans.

    Args:
        name: `scratch` for a small new model, or `scratch-6x192` for another depth and width. Otherwise a hub id, a
            local model folder, or an earlier run's export.
        optimizer: By default Muon from scratch, and otherwise AdamW.
        lr: The peak learning rate. By default 0.01 from scratch, and otherwise SFT's.
        state_cot: Follows the data's `state_cot`, and is kept in the export.
        canonical_names: Likewise.
        words: Further words that are one token each for a model from scratch. `fit` takes them from a folder's domain.
    """

    recipe = "plansformer"

    def __init__(
        self,
        name: str = "scratch",
        optimizer: Optimizer | None = None,
        lr: float | None = None,
        state_cot: StateCoT | None = None,
        canonical_names: bool | None = None,
        words: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        self.canonical_names = canonical_names  # a new tokenizer depends on these two
        self.words = words or []
        scratch = SCRATCH.fullmatch(name)
        optimizer = optimizer or ("muon" if scratch else "adamw")
        lr = 0.01 if scratch and lr is None else lr
        super().__init__(name=name, optimizer=optimizer, lr=lr, thinking=None, anchor=0.0, **kwargs)
        for name_of_sft in ("thinking", "anchor"):  # they are no arguments of this module, whose text is no chat
            self.hparams.pop(name_of_sft, None)
        self.hparams.update(optimizer=optimizer)
        if scratch and self.tuning != "full":
            raise InputError(
                f"A model from scratch trains all its weights. Drop {setting('model.tuning')}, or give "
                f"{setting('model.name')}."
            )
        self.state_cot = self.source.settings.get("state_cot", False) if state_cot is None else state_cot
        self.canonical_names = self._resolve_canonical_names(canonical_names)
        self.examined: list[Examined] = []  # by problem
        self._batches: list[list[Examined]] = []

    def _resolve_canonical_names(self, asked: bool | None) -> bool:
        """Return the setting of a trained planner, which knows its trained problems only under those names."""
        exported = self.source.settings
        if isinstance(self.source, ScratchSource) or exported.get("recipe") != self.recipe:
            return bool(asked)
        trained = bool(exported.get("canonical_names"))
        if asked not in (None, trained):
            raise InputError(
                f"This model was trained with{'' if trained else 'out'} canonical names. "
                f"Drop {setting('data.canonical_names')}."
            )
        return trained

    def default_tuning(self) -> str:
        """Return the default kind of tuning. A model from scratch stays fully tuned."""
        exported = self.source.settings
        return (
            "full"
            if exported.get("recipe") == self.recipe and exported["tuning"] == "full"
            else super().default_tuning()
        )

    def open_source(self, name: str, trust_remote_code: bool, revision: str | None = None) -> ModelSource:
        if SCRATCH.fullmatch(name):
            return ScratchSource(name, revision, canonical_names=bool(self.canonical_names), words=self.words)
        return ModelSource(name, trust_remote_code, revision)

    def export_settings(self) -> dict[str, Any]:
        return super().export_settings() | {"state_cot": self.state_cot, "canonical_names": self.canonical_names}

    def check_checkpoint(self, checkpoint: dict[str, Any], resuming: bool = False) -> None:
        if "glassfit" in checkpoint:
            checkpoint["glassfit"].setdefault("canonical_names", False)  # format version 1 had none
        super().check_checkpoint(checkpoint, resuming)

    def predict_step(self, share: Share[PromptBatch]) -> list[Reply]:
        """Write a plan for each prompt: a sample if it comes with a seed, and otherwise the greedy one."""
        batch = share.batch
        if not isinstance(batch, SeededPrompts):
            return super().predict_step(share)
        sampler = Sampler(batch.seeds, max(batch.limits), temperature=1.0, device=self.device)
        return write_replies(self.backbone, self.chat, share, sampler)

    def test_step(self, share: Share[Exam]) -> None:  # type: ignore[override]
        exam = share.batch
        plans = self.predict_step(Share(exam.prompts, share.global_count, share.size))
        tokens = self.backbone.log_probs(exam.candidates.rows, exam.candidates.targets)
        totals = exam.candidates.targets.totals(tokens)
        self._batches.append(
            [(plan, log_probs.tolist()) for plan, log_probs in zip(plans, totals.split(exam.sizes), strict=False)]
        )

    def on_test_epoch_end(self) -> None:
        self.examined = gather_in_order(self._batches)
        self._batches = []
