"""What every module that tunes a language model shares: loading, optimising, checkpoints and export."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from transformers import get_scheduler

from datamodules.batching import ChatFormat
from datamodules.errors import InputError, require_at_least
from modules.backbone import Backbone, LoRA, ModelSource
from modules.backbone.source import write_settings
from modules.loss import LossModule, require_finite

CHECKPOINT_FORMAT = 1
_WEIGHT_TYPES = {"bf16-mixed": torch.bfloat16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "muon": partial(torch.optim.Muon, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    "sgd": torch.optim.SGD,
}


class Tuner(LossModule):
    """A backbone with a LoRA adapter to train.

    Args:
        name: A hub id, a local model folder, or an earlier run's export.
        lora_rank: The rank of a new adapter. An export keeps its own rank, alpha and dropout.
        lora_alpha: The adapter's update is scaled by alpha / rank.
        lora_dropout: Dropout on the adapter's input.
        qlora: Hold the frozen weights in 4-bit NF4. Needs the qlora extra. By default only if an export did.
        gradient_checkpointing: Store one state per block and recompute the rest, for about half as much time again.
        optimizer: Muon learns most in a run of a few hundred steps. Its learning rate is on AdamW's scale.
        lr: The peak learning rate.
        weight_decay: Decay of the trained weights.
        warmup: The share of all steps over which the learning rate rises.
        schedule: How it falls afterwards.
        trust_remote_code: Let the model's repository run code of its own.
    """

    backbone: Backbone

    def __init__(
        self,
        name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        lora_rank: int = 16,
        lora_alpha: float = 32,
        lora_dropout: float = 0.0,
        qlora: bool | None = None,
        gradient_checkpointing: bool = False,
        optimizer: Literal["adamw", "muon", "sgd"] = "muon",
        lr: float = 4e-3,
        weight_decay: float = 0.0,
        warmup: float = 0.05,
        schedule: Literal["linear", "cosine", "constant"] = "linear",
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        require_at_least(1, "model", lora_rank=lora_rank)
        require_at_least(0, "model", lr=lr, weight_decay=weight_decay, warmup=warmup, lora_dropout=lora_dropout)
        if max(warmup, lora_dropout) > 1:
            raise InputError("--model.warmup and --model.lora_dropout are shares, from 0 to 1.")
        self.source = ModelSource(name, trust_remote_code)
        self.qlora = self.source.settings.get("qlora", False) if qlora is None else qlora
        self.save_hyperparameters(logger=False)
        self.strict_loading = False  # checkpoints hold no frozen weights; on_load_checkpoint checks the rest

    @property
    def chat(self) -> ChatFormat:
        return self.source.chat

    @property
    @abstractmethod
    def last_adapted_layer(self) -> int: ...

    def export_settings(self) -> dict[str, Any]:
        """What the export needs besides its weights."""
        return {"qlora": self.qlora}

    def configure_model(self) -> None:
        """Load the weights. Lightning calls this once the data has been read and checked."""
        if hasattr(self, "backbone"):
            return
        settings = self.hparams
        # Frozen weights are held at the precision of the computation, so autocast has nothing to convert at each step.
        dtype = _WEIGHT_TYPES.get(self._trainer.precision if self._trainer else "", torch.float32)
        lora = LoRA(self.last_adapted_layer, settings["lora_rank"], settings["lora_alpha"], settings["lora_dropout"])
        base = self.source.load_base(dtype, qlora=self.qlora)
        self.backbone = Backbone(base, self.source.adapter or lora, settings["gradient_checkpointing"])

    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings, steps = self.hparams, self.trainer.estimated_stepping_batches
        if not 0 <= steps < float("inf"):
            raise InputError("The learning rate's schedule needs an end. Set --trainer.max_epochs or max_steps.")
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = _OPTIMIZERS[settings["optimizer"]](
            weights, lr=settings["lr"], weight_decay=settings["weight_decay"]
        )
        schedule = settings["schedule"].replace("constant", "constant_with_warmup")
        scheduler = get_scheduler(schedule, optimizer, int(settings["warmup"] * steps), int(steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        # Counting the steps above builds the loader before a checkpoint is restored, and Lightning then never gives it
        # its saved place.
        self.trainer.fit_loop._load_combined_loader_states()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = {name: checkpoint["state_dict"][name] for name in self._trained_shapes()}
        for weight in checkpoint["state_dict"].values():
            require_finite(weight, "A trained weight")  # and so the last good checkpoint stays
        checkpoint["glassfit"] = {"format_version": CHECKPOINT_FORMAT, **self._identity()}

    def check_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refuse a checkpoint of another model or adapter. This needs no weights."""
        stored = checkpoint.get("glassfit")
        if stored is None:
            raise InputError("The checkpoint was not saved by glassfit.")
        if stored["format_version"] > CHECKPOINT_FORMAT:
            raise InputError("The checkpoint was saved by a newer glassfit. Upgrade to open it.")
        for key, value in self._identity().items():
            if stored.get(key) != value:
                raise InputError(f"The checkpoint has {key} {stored.get(key)}, not {value}. Keep its --model flags.")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.check_checkpoint(checkpoint)
        self.configure_model()
        if {name: weight.shape for name, weight in checkpoint["state_dict"].items()} != self._trained_shapes():
            raise InputError(f"The checkpoint's weights do not fit {self.source.name}. Has that model changed?")

    def export(self, folder: Path) -> None:
        """Write a PEFT adapter and its tokenizer, which plain `peft` loads and `--model.name` accepts."""
        self.backbone.peft.save_pretrained(str(folder), save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's model card, with every field blank
        self.chat.tokenizer.save_pretrained(folder)
        write_settings(folder, self.export_settings())

    def _identity(self) -> dict[str, Any]:
        settings = {key: self.hparams[key] for key in ("lora_rank", "lora_alpha")}
        return {"base": self.source.base, **settings, **self.export_settings()}

    def _trained_shapes(self) -> dict[str, torch.Size]:
        return {name: weight.shape for name, weight in self.named_parameters() if weight.requires_grad}
