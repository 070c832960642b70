"""The precision that a run takes when `--trainer.precision` is not given."""

import torch
from lightning import Trainer
from lightning.pytorch.plugins import DeepSpeedPrecision, Precision

from modules.backbone import ModelSource
from modules.backbone.rounding import MAX_GRADIENT_ERROR, bf16_gradient_error
from modules.memory_limits import host_limit
from recipes.runtime.terminal import say
from recipes.runtime.zero import ZeRO


def settle_default_precision(trainer: Trainer, source: ModelSource) -> str:
    """Move a trainer that has not started from bf16 to float32, if bf16 would distort this model's gradient.

    Returns the precision, which belongs in `config.yaml`: a resumed run then keeps it, on any machine.
    """
    if "bf16" not in trainer.precision or getattr(source.config, "quantization_config", None):
        return trainer.precision  # weights that are stored quantised have no float32 form to compare with
    stored_bytes = source.count_parameters()[0] * (source.config.dtype or torch.float32).itemsize
    if stored_bytes > host_limit() / trainer.num_devices / 2:
        say("Using bf16-mixed unchecked: host memory is too small to compare this model's gradient with float32's.")
        return trainer.precision
    error = bf16_gradient_error(source, trainer.strategy.root_device)
    if error > MAX_GRADIENT_ERROR:
        sharded = isinstance(trainer.strategy, ZeRO)
        trainer.strategy.precision_plugin = DeepSpeedPrecision("32-true") if sharded else Precision()
        say(
            f"Using 32-true: in bf16 this model's gradient is off by {error:.0%}. "
            "--trainer.precision bf16-mixed overrides this."
        )
    return trainer.precision
