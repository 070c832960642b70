"""A DeepSpeed configuration says how to shard. The flags say what is trained, so that `config.yaml` stays true."""

import json
from pathlib import Path
from typing import Any

from datamodules import InputError


def read_config(path: str) -> dict[str, Any]:
    try:
        config = json.loads(Path(path).expanduser().read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a DeepSpeed configuration: it must hold one JSON object.")
    return config


def settle_config(
    given: dict[str, Any], *, batch_size: int, accumulation: int, ranks: int, clipping: float, precision: str
) -> dict[str, Any]:
    """Fill in what is "auto" or absent from the flags, and refuse what contradicts them."""
    config = _without_auto(given)
    zero = config.get("zero_optimization")
    if not isinstance(zero, dict) or zero.get("stage") not in (1, 2, 3):
        raise InputError("DeepSpeed needs zero_optimization.stage 1, 2 or 3. Without sharding, use the strategy ddp.")
    if any((zero.get(key) or {}).get("device") == "nvme" for key in ("offload_optimizer", "offload_param")):
        raise InputError("Offload to NVMe is not supported. Offload to the CPU.")
    if (zero.get("offload_optimizer") or {}).get("ratio", 1) != 1:
        raise InputError(
            "An offload_optimizer.ratio below 1 needs DeepSpeed's own Adam, and the optimiser here is the recipe's. "
            "Remove the ratio, or offload_optimizer."
        )
    if precision not in ("32-true", "bf16-mixed") or config.get("fp16", {}).get("enabled"):
        raise InputError("DeepSpeed runs here in bf16 or float32. Pass --trainer.precision bf16-mixed or 32-true.")
    for section in ("optimizer", "scheduler"):
        if config.pop(section, {}).get("params"):
            raise InputError(f"The DeepSpeed configuration sets the {section}. Remove that, and use the --model flags.")

    def settle(section: dict[str, Any], key: str, value: Any, flag: str, name: str = "") -> None:
        if section.setdefault(key, value) != value:
            raise InputError(
                f"The DeepSpeed configuration has {name or key} {section[key]}, but {flag} gives {value}. "
                'Change the flag, or write "auto" there.'
            )

    settle(config, "train_micro_batch_size_per_gpu", batch_size, "--data.batch_size")
    settle(config, "gradient_accumulation_steps", accumulation, "--trainer.accumulate_grad_batches")
    settle(config, "train_batch_size", batch_size * accumulation * ranks, "--data.batch_size over all ranks")
    settle(config, "gradient_clipping", clipping, "--trainer.gradient_clip_val")
    settle(config.setdefault("bf16", {}), "enabled", "bf16" in precision, "--trainer.precision", "bf16.enabled")
    # The optimiser is the module's own, with offload too, so that every strategy takes the same steps.
    return config | {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}
