"""A floor on what training takes, so that a run that cannot fit, or cannot save in time, says so before it loads."""

from dataclasses import dataclass, replace

import torch
from lightning import Trainer

from modules.curvature.memory import in_units
from modules.memory_limits import total_bytes
from modules.training.tuner import Tuner
from recipes.runtime.scaling import seconds_to_save
from recipes.runtime.zero import ZeRO

_STATE_BYTES = {"adamw": 8, "muon": 4, "sgd": 0}
_WRITTEN_PER_SECOND = 200e6  # bytes, as on a slow network disk
_DEVICE_COUNTS = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Footprint:
    """An estimate of the memory for weights, gradients and optimiser state. Activations and adapters come on top."""

    parameters: int
    unquantised: int  # those among them that QLoRA leaves as they are
    tuning: str
    optimizer: str
    width: int  # bytes to a weight
    stage: int = 0  # ZeRO's
    ranks: int = 1
    offloaded: tuple[str, ...] = ()  # "optimizer", "param"

    @property
    def per_rank(self) -> float:
        def share(stage: int, part: str) -> float:
            return 0 if part in self.offloaded else self.parameters / (self.ranks if self.stage >= stage else 1)

        if self.tuning == "qlora":  # under stage 3 too, each rank first loads it whole
            return (self.parameters - self.unquantised) / 2 + self.unquantised * self.width
        if self.tuning == "lora":
            return self.width * share(3, "param")
        width, master = (self.width, 4) if self.stage else (max(self.width, 4), 0)
        state = master + _STATE_BYTES[self.optimizer]
        return width * (share(3, "param") + share(2, "optimizer")) + state * share(1, "optimizer")

    def remedies(self, room: float, separate_memory: bool) -> list[str]:
        """Return flags that would bring the footprint within `room`.

        More ranks help only if each has memory of its own.
        """
        narrow = replace(self, width=2)
        also = " --trainer.precision bf16-mixed" * (self.width > 2)
        tried = {also: narrow} | {
            f"--model.tuning {tuning}{also}": replace(narrow, tuning=tuning) for tuning in ("lora", "qlora")
        }
        fitting = [flags.strip() for flags, footprint in tried.items() if footprint.per_rank < room]
        sharded = (
            device_count
            for device_count in _DEVICE_COUNTS
            if separate_memory and replace(self, stage=3, ranks=device_count).per_rank < room
        )
        return fitting + [f"--trainer.strategy deepspeed_stage_3 on {count} devices" for count in sharded][:1]


def memory_warning(module: Tuner, trainer: Trainer) -> str | None:
    """Return what to say before the model loads, if it cannot fit or its checkpoint cannot be written in time."""
    footprint = Footprint(
        *module.source.count_parameters(),
        module.tuning,
        module.hparams["optimizer"],
        2 if "16" in trainer.precision else 4,
    )
    device = trainer.strategy.root_device
    if isinstance(trainer.strategy, ZeRO):
        zero = (trainer.strategy.config or {})["zero_optimization"]
        moved = [part for part in ("optimizer", "param") if (zero.get(f"offload_{part}") or {}).get("device") == "cpu"]
        offloaded = () if device.type == "cpu" else tuple(moved)
        footprint = replace(footprint, stage=zero["stage"], ranks=trainer.world_size, offloaded=offloaded)
    warnings = [_room_warning(footprint, device, trainer.num_devices), _save_warning(footprint)]
    return "\n".join(filter(None, warnings)) or None


def _room_warning(footprint: Footprint, device: torch.device, ranks_on_node: int) -> str | None:
    if footprint.per_rank < (room := total_bytes(device, ranks_on_node)):
        return None
    remedies = footprint.remedies(room, separate_memory=device != torch.device("cpu"))
    return (
        f"warning: This needs at least {in_units(footprint.per_rank)} on each device, before any activations, and one "
        f"has {in_units(room)}. Try {', or '.join(remedies) or 'a smaller model'}."
    )


def _save_warning(footprint: Footprint) -> str | None:
    """Return a warning if the checkpoint may not be written in time.

    An adapter's is small, so that takes full tuning.
    """
    launcher = seconds_to_save()
    if footprint.tuning != "full" or launcher is None:
        return None
    seconds, fix = launcher
    size = footprint.parameters * (4 + _STATE_BYTES[footprint.optimizer])
    if size < seconds * _WRITTEN_PER_SECOND:
        return None
    return (
        f"warning: After SIGTERM this launcher leaves {seconds} s to write a checkpoint of {in_units(size)}. If that "
        f"is too short, the steps since the last checkpoint are lost. {fix}."
    )
