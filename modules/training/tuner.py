"""What every module that tunes a language model shares: loading, optimising, checkpoints and export."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from transformers import get_scheduler

from datamodules.batching import ChatFormat
from datamodules.errors import InputError, require_at_least, setting
from datamodules.stored_formats import FORMAT_VERSIONS, require_known_format
from modules.backbone import Backbone, LoRA, ModelSource
from modules.backbone.export_settings import write_settings
from modules.backbone.kernels.attention import use_flex_attention
from modules.backbone.lora_settings import merge_advice, resolve_lora_settings, upgrade_model_settings
from modules.backbone.placement import weight_dtype
from modules.backbone.saving import load_merged, save_export
from modules.backbone.source import DEFAULT_MODEL
from modules.backbone.towers import drop_towers
from modules.lightning_internals import allow_gradient_clipping, attached_trainer, restore_train_loader_state
from modules.ranks import on_any_rank, whole_shape
from modules.training.loss import LossModule, NotFinite
from modules.training.muon import FloatMuon

Optimizer = Literal["adamw", "muon", "sgd"]
_NETWORK = "backbone.network."
_MUON: dict[str, Any] = {"momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "muon": partial(torch.optim.Muon, **_MUON),
    "sgd": torch.optim.SGD,
}


class Tuner(LossModule):
    """The base of the modules that fine-tune a language model, whole or through a LoRA adapter.

    Args:
        name: A model's or an adapter's hub id or local folder, or an earlier run's export.
        tuning: `qlora` holds the frozen weights in 4-bit NF4, and needs the qlora extra. By default an adapter export's
            own, or else `lora`.
        lora_rank: By default 16, and for CoSToM 32. A saved adapter keeps its own rank, alpha, dropout and targets, and
            refuses others.
        lora_alpha: The adapter's update is scaled by alpha / rank. By default 32, and for CoSToM 64.
        lora_dropout: Dropout on the adapter's input. By default 0.
        gradient_checkpointing: Store one state per block and recompute the rest, for about half as much time again.
        optimizer: Muon learns most in a run of a few hundred steps. Its learning rate is on AdamW's scale.
        lr: The peak learning rate.
        weight_decay: Decay of the trained weights.
        warmup: The share of all steps over which the learning rate rises.
        schedule: How it falls afterwards.
        trust_remote_code: Let the model's repository run code of its own.
        revision: A branch, tag or commit of the hub repository, or for a local adapter, of its base model.
        lora_targets: `linear` adapts the blocks' linear layers. `all`, the default, adds the experts of a mixture, and
            the rows of an end token that pretraining never used.
        use_kernels: Let transformers replace layers with GPU kernels from the hub. Few have a second derivative.
        flex_attention: On a GPU, run prefix trees of 1,024 tokens or more on FlexAttention, which needs Triton.
        compile: Train the blocks through `torch.compile`, for a GPU. It needs Triton, and does nothing under ZeRO-3.
    """

    backbone: Backbone
    recipe: ClassVar[str]
    mergeable: ClassVar[bool] = True  # whether the adapter still does its job once merged into the model
    writes_replies: ClassVar[bool] = True  # whether the tuned model replies to a prompt on its own
    learns_to_end: ClassVar[bool] = False  # whether a new adapter may train the rows of the token that ends a reply
    lora_defaults: ClassVar[dict[str, Any]] = {}  # the `lora_*` settings in which a new adapter differs from the usual

    def __init__(
        self,
        name: str = DEFAULT_MODEL,
        tuning: Literal["lora", "qlora", "full"] | None = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_dropout: float | None = None,
        gradient_checkpointing: bool = False,
        optimizer: Optimizer = "muon",
        lr: float = 4e-3,
        weight_decay: float = 0.0,
        warmup: float = 0.05,
        schedule: Literal["linear", "cosine", "constant"] = "linear",
        trust_remote_code: bool = False,
        revision: str | None = None,
        lora_targets: Literal["all", "linear"] | None = None,
        use_kernels: bool = False,
        flex_attention: bool = False,
        compile: bool = False,
    ) -> None:
        super().__init__()
        require_at_least(0, "model", lr=lr, weight_decay=weight_decay, warmup=warmup)
        if warmup > 1:
            raise InputError(f"{setting('model.warmup')} is a share, from 0 to 1.")
        self.source = self.open_source(name, trust_remote_code, revision)
        self.tuning = tuning or self.default_tuning()
        if self.tuning == "full" and self.source.adapter:
            raise InputError(f"{name} is an adapter, and full tuning needs a whole model. Merge it {merge_advice()}.")
        if self.tuning == "full" and optimizer == "muon" and not self.source.only_matrices:
            raise InputError(
                f"Muon takes only an adapter's matrices. For full tuning, pass {setting('model.optimizer', 'adamw')}."
            )
        self.save_hyperparameters(logger=False)
        self.hparams.update(tuning=self.tuning, lr=lr, revision=self.source.pinned_revision)
        self.hparams.update(resolve_lora_settings(self.hparams, self.tuning, self.source.adapter, self.lora_defaults))
        self.strict_loading = False  # checkpoints hold no frozen weights; on_load_checkpoint checks the rest

    def open_source(self, name: str, trust_remote_code: bool, revision: str | None = None) -> ModelSource:
        return ModelSource(name, trust_remote_code, revision)

    def default_tuning(self) -> str:
        return str(self.source.settings.get("tuning", "lora")) if self.source.adapter else "lora"

    @property
    def chat(self) -> ChatFormat:
        return self.source.chat

    @property
    def last_adapted_layer(self) -> int:
        return self.source.depth - 1

    @property
    def frozen_dtype(self) -> torch.dtype:
        """The precision of the computation, so that autocast has nothing to convert at each step."""
        trainer = attached_trainer(self)
        return weight_dtype(trainer.precision) if trainer else torch.float32

    @property
    def loading_dtype(self) -> torch.dtype:
        """The precision in which the model loads. Trained weights need float32, unless DeepSpeed keeps a copy so."""
        trainer = attached_trainer(self)
        mixed = (
            trainer and "mixed" in trainer.precision and not isinstance(trainer.precision_plugin, DeepSpeedPrecision)
        )
        return torch.float32 if mixed and self.tuning == "full" else self.frozen_dtype

    def export_settings(self) -> dict[str, Any]:
        """Return what the export needs besides its weights."""
        return {"recipe": self.recipe, "tuning": self.tuning}

    def resolved_settings(self) -> dict[str, Any]:
        """Return the values of arguments that may have been left open."""
        exported = {key: value for key, value in self.export_settings().items() if key != "recipe"}
        resolved = {
            key: value for key, value in self.hparams.items() if key in ("lr", "revision") or key.startswith("lora_")
        }
        return exported | resolved

    def configure_model(self) -> None:
        """Load the weights. Lightning calls this once the data has been read and checked."""
        if hasattr(self, "backbone"):
            return
        self.load_backbone(self.loading_dtype)

    def load_backbone(self, dtype: torch.dtype) -> None:
        settings = self.hparams
        with torch.random.fork_rng(devices=[]):  # so that an adapter starts the same however the model was loaded
            base = self.source.load_base(dtype, quantised=self.tuning == "qlora", use_kernels=settings["use_kernels"])
        if settings["flex_attention"]:
            use_flex_attention(base)
        adapter = None if self.tuning == "full" else self.source.adapter or self.new_adapter(self.last_adapted_layer)
        self.backbone = Backbone(base, adapter, settings["gradient_checkpointing"])
        self.backbone.compiles = settings["compile"]

    def keep_reference(self, dtype: torch.dtype) -> None:
        """Keep the model as it was loaded, for `as_reference`. Only under full tuning is that a second copy."""
        if self.tuning == "full":
            self.reference = Backbone(self.source.load_base(dtype).requires_grad_(False), None)
        elif self.source.adapter:
            self.backbone.freeze_adapter_copy()

    def as_reference(self) -> tuple[Backbone, AbstractContextManager[None]]:
        """Return the backbone that serves as the reference, and the context inside which it does."""
        if self.tuning == "full":
            return self.reference, nullcontext()
        return self.backbone, self.backbone.frozen_adapter() if self.source.adapter else self.backbone.adapter(False)

    def new_adapter(self, last_layer: int) -> LoRA:
        settings = self.hparams
        shape = settings["lora_rank"], settings["lora_alpha"], settings.get("lora_dropout", 0.0)
        end_tokens = self.chat.stop_ids if self.learns_to_end else frozenset()
        return LoRA(last_layer, *shape, settings["lora_targets"], end_tokens)

    def load_merged(self, dtype: torch.dtype) -> None:
        """Load whole weights in place of `load_backbone`, with any adapter added in and none of them frozen."""
        self.backbone = Backbone(load_merged(self.source), None)
        for weight in self.parameters():  # buffers, such as rotary frequencies, keep their precision
            weight.requires_grad_().data = weight.data.to(dtype)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings = self.hparams
        steps = self.trainer.estimated_stepping_batches
        if not 0 <= steps < float("inf"):
            raise InputError(
                f"The learning rate's schedule needs an end. Set {setting('trainer.max_epochs')} or max_steps."
            )
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        if settings["optimizer"] == "muon" and any(len(shape) != 2 for shape in self._trained_shapes().values()):
            raise InputError(
                f"Muon takes only matrices, and {self.source.name} also trains vectors, such as a norm's gains or "
                f"DoRA's magnitudes. Pass {setting('model.optimizer', 'adamw')}."
            )
        make = _OPTIMIZERS[settings["optimizer"]]
        if settings["optimizer"] == "muon" and self.tuning == "full":
            make = partial(FloatMuon, **_MUON)
        optimizer = make(weights, lr=settings["lr"], weight_decay=settings["weight_decay"])
        allow_gradient_clipping(optimizer)
        schedule = settings["schedule"].replace("constant", "constant_with_warmup")
        scheduler = get_scheduler(schedule, optimizer, int(settings["warmup"] * steps), int(steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        super().on_train_start()
        # Counting the steps above builds the loader before a checkpoint is restored, and Lightning then never gives it
        # its saved place.
        restore_train_loader_state(self.trainer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Leave out frozen weights, and save nothing that has diverged, so that the last good checkpoint stays."""
        self.require_finite_loss()
        weights = checkpoint["state_dict"] = self._trained(checkpoint["state_dict"])
        if on_any_rank(not all(weight.isfinite().all() for weight in weights.values()), self.device):
            raise NotFinite(f"A weight at step {self.global_step}")
        checkpoint["glassfit"] = {"format_version": FORMAT_VERSIONS["checkpoint"], "name": self.source.name}
        checkpoint["glassfit"] |= self._identity()
        checkpoint["glassfit"]["fingerprint"] = self.source.fingerprint
        if self.chat.template.trained_to_think:
            checkpoint["glassfit"]["trained_to_think"] = True

    @classmethod
    def settings_in(cls, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that make the checkpoint's module."""
        stored = _glassfit_part(checkpoint)
        if stored["recipe"] != cls.recipe:
            raise InputError(f"The checkpoint is another recipe's: {stored['recipe']}. Open it with that one.")
        return _model_settings(checkpoint)

    def check_checkpoint(self, checkpoint: dict[str, Any], resuming: bool = False) -> None:
        """Refuse a checkpoint of another model or adapter, or to resume, of another optimiser. It needs no weights."""
        stored = _glassfit_part(checkpoint)
        expected = self._identity()
        stored |= {key: value for key, value in _model_settings(checkpoint).items() if key.startswith("lora_")}
        if resuming:
            if "optimizer_states" not in checkpoint:
                raise InputError("This checkpoint holds weights alone. Run `export` on it, and train that model.")
            stored = checkpoint["hyper_parameters"] | stored
            expected |= {key: self.hparams[key] for key in ("optimizer", "lr", "weight_decay")}
        for key, value in expected.items():
            if stored.get(key) != value:
                raise InputError(f"The checkpoint has {key} {stored.get(key)}, not {value}. Keep its model settings.")
        self.source.require_weights(stored.get("fingerprint"), "the checkpoint")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.check_checkpoint(checkpoint)
        self.chat.template.trained_to_think |= "trained_to_think" in checkpoint["glassfit"]
        self.configure_model()
        drop_towers(checkpoint, self, self.backbone.model)
        if {name: weight.shape for name, weight in checkpoint["state_dict"].items()} != self._trained_shapes():
            raise InputError(f"The checkpoint's weights do not fit {self.source.name}. Has that model changed?")

    def export(self, folder: Path, state: Mapping[str, Tensor] | None = None) -> None:
        """Write an adapter or a whole model, with its tokenizer. Plain `peft` or `transformers` loads it.

        Args:
            folder: Where to.
            state: Weights to write in place of the module's own: a checkpoint's, or those that a strategy gathered.
        """
        weights = self._trained(self.state_dict() if state is None else state)
        network_weights = {
            name.removeprefix(_NETWORK): weight for name, weight in weights.items() if name.startswith(_NETWORK)
        }
        save_export(self.backbone, self.source, network_weights, folder)
        write_settings(folder, self.export_settings())

    def _identity(self) -> dict[str, Any]:
        settings = {key: self.hparams[key] for key in ("lora_rank", "lora_alpha")}
        return {**self.export_settings(), "base": self.source.base, **settings}

    def _trained(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the trained weights among those of `state`. Under ZeRO, only the first rank has any."""
        return {name: state[name] for name in self._trained_shapes() if name in state}

    def _trained_shapes(self) -> dict[str, torch.Size]:
        trained = [(name, weight) for name, weight in self.named_parameters() if weight.requires_grad]
        return {name: whole_shape(weight) for name, weight in trained}


def _model_settings(checkpoint: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in checkpoint["hyper_parameters"].items() if key[0] != "_"}
    settings["name"] = _glassfit_part(checkpoint)["name"]
    return settings | upgrade_model_settings(settings)


def _glassfit_part(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if "glassfit" not in checkpoint:
        raise InputError("The checkpoint was not saved by glassfit.")
    require_known_format("checkpoint", checkpoint["glassfit"]["format_version"], "The checkpoint")
    return dict(checkpoint["glassfit"])
