"""From the `--trainer.*` flags to the trainer's arguments."""

from typing import Any

from lightning import Callback
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, LayerSync, Precision
from torch.utils.tensorboard.summary import hparams

from callbacks import Progress
from datamodules.errors import require_at_least
from modules.backbone.placement import default_precision
from recipes.runtime.arguments import flatten
from recipes.runtime.checkpoints import Checkpoints, StraightToDisk
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.scaling import choose_strategy, launched_ranks
from recipes.runtime.terminal import say

TRAINER_DEFAULTS = {
    "devices": 1,
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 1,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "use_distributed_sampler": False,  # the loaders deal out their own rows, and repeat none
    "inference_mode": False,  # ZeRO-3 cannot train on weights that were gathered under it
}


class _TensorBoard(TensorBoardLogger):
    def log_hyperparams(self, params: Any, metrics: Any = None, step: int | None = None) -> None:
        """Write the settings into the event file too. Lightning does that only beside a metric's first value."""
        super().log_hyperparams(params, metrics, step)
        _, session_start, _ = hparams({name: _as_scalar(value) for name, value in flatten(params)}, {})
        self.experiment.file_writer.add_summary(session_start)


def _as_scalar(value: Any) -> Any:
    return value if isinstance(value, bool | int | float) else str(value)


def trainer_arguments(given: Any, cpu_bf16: bool, metrics: MetricsLog, saver: Checkpoints) -> dict[str, Any]:
    """Return the trainer's arguments that replace or extend the `given` ones."""
    require_at_least(1, "trainer", accumulate_grad_batches=given.accumulate_grad_batches)
    tensorboard = _TensorBoard(metrics.folder.path, name="tensorboard", version="", default_hp_metric=False)
    callbacks = _listed(given.callbacks, Callback)
    callbacks.append(saver.ending)
    if given.enable_checkpointing is not False:
        callbacks.append(saver)
    if given.enable_progress_bar is not False and not _listed(callbacks, ProgressBar):
        callbacks.append(Progress())
    precision = str(given.precision or default_precision(given.accelerator, cpu_bf16))
    if precision in ("bf16-true", "16-true"):
        precision = precision.replace("true", "mixed")
        say(f"Using {precision}: {given.precision} would round away small updates, and distort rotary positions.")
    plugins = _listed(given.plugins, CheckpointIO | ClusterEnvironment | LayerSync | Precision)
    ranks = {} if _listed(plugins, ClusterEnvironment) else launched_ranks(given.num_nodes)
    plugins += [*ranks.pop("plugins", []), *([] if _listed(plugins, CheckpointIO) else [StraightToDisk()])]
    return {
        "max_epochs": (1 if given.max_steps < 0 else -1) if given.max_epochs is None else given.max_epochs,
        "logger": [metrics, *([] if given.logger is False else [tensorboard]), *_listed(given.logger, Logger)],
        "callbacks": callbacks,
        "precision": precision,
        "default_root_dir": metrics.folder.path,
        "strategy": choose_strategy(given.strategy, given.accelerator),
        "plugins": plugins,
        **ranks,
    }


def _listed(value: Any, kind: Any) -> list[Any]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, kind)]
