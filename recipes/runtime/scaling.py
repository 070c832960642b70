"""From flags and a launcher's environment to a strategy, a number of ranks and each rank's share of the batch."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DeepSpeedStrategy, StrategyRegistry

from datamodules import InputError
from datamodules.batching import WindowDataModule
from modules.lightning_internals import process_group_timeout
from modules.ranks import gather_in_order
from recipes.runtime.zero import ZeRO
from recipes.runtime.zero.config import read_config

LAUNCHER_GRACE = 30  # seconds between SIGTERM and SIGKILL, under torchrun and the deepspeed launcher


def choose_strategy(given: Any, accelerator: Any) -> Any:
    """Return the trainer's strategy for one of Lightning's names or strategies, or the path of a DeepSpeed
    configuration.
    """
    on_cpu = accelerator == "cpu" or not torch.cuda.is_available()
    if isinstance(given, DeepSpeedStrategy):
        return ZeRO(on_cpu=on_cpu, config=given.config, timeout=process_group_timeout(given))
    name = given if isinstance(given, str) else type(given).__name__
    if name.lower().endswith(".json"):
        return ZeRO(on_cpu=on_cpu, config=read_config(name))
    if name.startswith("deepspeed") and name in StrategyRegistry:
        return ZeRO(on_cpu=on_cpu, **StrategyRegistry[name]["init_params"])
    if any(word in name.lower() for word in ("deepspeed", "fsdp", "spawn", "fork", "notebook", "parallel")):
        raise InputError(
            f"--trainer.strategy {name} is not supported. Choose ddp, deepspeed_stage_1, deepspeed_stage_2, "
            "deepspeed_stage_3, either of the last two with _offload, or a DeepSpeed JSON file."
        )
    return given


def launched_ranks(num_nodes: int) -> dict[str, Any]:
    """Return the trainer's arguments for ranks that torchrun, the deepspeed launcher or srun has started."""
    variables = os.environ
    environment = LightningEnvironment()
    if TorchElasticEnvironment.detect():
        return _ranks(variables["WORLD_SIZE"], int(variables["LOCAL_WORLD_SIZE"]), TorchElasticEnvironment())
    if "CROSS_RANK" in variables:  # the deepspeed launcher's name for the node's rank
        variables["NODE_RANK"] = variables["CROSS_RANK"]
        return _ranks(variables["WORLD_SIZE"], int(variables["LOCAL_SIZE"]), environment)
    if int(tasks := variables.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        if "SLURM_NTASKS_PER_NODE" not in variables:
            raise InputError("Give Slurm --ntasks-per-node, with one task for each device.")
        # Lightning's requeueing would save from inside a signal handler, to a file of its own.
        return _ranks(tasks, int(tasks) // int(variables["SLURM_NNODES"]), SLURMEnvironment(auto_requeue=False))
    if num_nodes > 1 and "MASTER_ADDR" not in variables:
        raise InputError(f"{num_nodes} nodes need a launcher such as torchrun. For one, pass --trainer.num_nodes 1.")
    return {"plugins": [environment]}  # inside a Slurm job too, Lightning then starts the other ranks itself


def keep_global_batch(trainer: Trainer, data: WindowDataModule, global_batch: int) -> None:
    """Set the accumulation, and lower the batch size if need be, so that these ranks take `global_batch` a step."""
    ranks = trainer.world_size
    per_rank, left = divmod(global_batch, ranks)
    if left:
        raise InputError(
            f"This run takes {global_batch} examples a step, which {ranks} ranks cannot share. Use a number that "
            "divides it, or run `export` and start a new run from those weights, with a new optimiser and schedule."
        )
    data.batch_size = max(size for size in range(1, data.batch_size + 1) if per_rank % size == 0)
    trainer.accumulate_grad_batches = per_rank // data.batch_size


def require_shared_folder(trainer: Trainer, folder: Path, needed_by: str) -> None:
    """Refuse a folder in which some rank cannot see what the first one writes. All ranks call this."""
    if trainer.world_size == 1:
        return
    marker = folder / trainer.strategy.broadcast(f".shared-{secrets.token_hex(8)}")
    if trainer.is_global_zero:
        marker.touch()
    trainer.strategy.barrier()
    with suppress(FileNotFoundError):
        list(folder.iterdir())  # makes an NFS client refresh what it has cached of the folder
    blind_ranks = gather_in_order([[] if marker.exists() else [trainer.global_rank]])
    if trainer.is_global_zero:
        marker.unlink()
    if blind_ranks:
        raise InputError(
            f"Rank {blind_ranks[0]} cannot see the first rank's run folder, which {needed_by} needs. "
            "Put --run_dir on a disk that all nodes share."
        )


def seconds_to_save() -> tuple[int, str] | None:
    """Return how long this launcher waits between SIGTERM and SIGKILL, and how to get longer.

    None if that is not known.
    """
    if TorchElasticEnvironment.detect():
        seconds = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", LAUNCHER_GRACE))
        return seconds, "Raise TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    if "CROSS_RANK" in os.environ:
        return LAUNCHER_GRACE, "Launch with scripts/launch/torchrun.sh, which waits longer"
    return None


def _ranks(total: str, per_node: int, environment: Any) -> dict[str, Any]:
    return {"devices": per_node, "num_nodes": int(total) // per_node, "plugins": [environment]}
