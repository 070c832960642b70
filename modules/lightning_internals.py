"""Every private name of Lightning that glassfit uses, behind a plain function or a public hook.

When a new version of Lightning breaks glassfit, look here first.
"""

from datetime import timedelta
from typing import Any

from lightning import LightningModule, Trainer
from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities.data import _extract_batch_size
from torch import nn
from torch.optim import Optimizer


def attached_trainer(module: LightningModule) -> Trainer | None:
    """Return the module's trainer, or None where `module.trainer` would raise."""
    return module._trainer


def allow_gradient_clipping(optimizer: Optimizer) -> None:
    """Let Lightning clip a fused optimiser's gradients, which it refuses if the optimiser unscales them itself."""
    optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]


def restore_train_loader_state(trainer: Trainer) -> None:
    """Give the training loader the position that the checkpoint saved, if one is being resumed."""
    trainer.fit_loop._load_combined_loader_states()


def validation_loader(trainer: Trainer) -> Any:
    """Return what `val_dataloader` gives, or what was passed to `fit` in its place. With neither, an empty list."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.dataloader() if source.is_defined() else []


def before_batch_transfer(module: LightningModule, batch: Any) -> Any:
    """Apply the `on_before_batch_transfer` hook of the data module, or else of the module, to a batch."""
    return module._on_before_batch_transfer(batch)


def infer_batch_size(batch: Any) -> int:
    """Return the length of the first tensor in a batch, or 1 if it has none. Unlike Lightning, never warn or raise."""
    return next(filter(None, _extract_batch_size(batch)), 1)


def get_rng_states() -> dict[str, Any]:
    """Return the states of the global random generators of Python, NumPy, torch and CUDA."""
    return _collect_rng_states()


def set_rng_states(states: dict[str, Any]) -> None:
    """Restore what `get_rng_states` returned."""
    _set_rng_states(states)


def is_accumulating(trainer: Trainer) -> bool:
    """Return whether the current micro-batch leaves its global batch unfinished."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def validation_is_due(trainer: Trainer) -> bool:
    """Return whether Lightning will validate after the current micro-batch."""
    fit_loop = trainer.fit_loop
    return fit_loop.epoch_loop._should_check_val_fx(fit_loop._data_fetcher)  # type: ignore[arg-type]


def validates_by_clock(trainer: Trainer) -> bool:
    """Return whether `val_check_interval` is a time, and not a number of batches."""
    return bool(trainer._val_check_time_interval)  # type: ignore[attr-defined]


def set_logging_step(trainer: Trainer, step: int) -> None:
    """Set the step under which Lightning logs the next metrics."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def flush_train_step_metrics(trainer: Trainer) -> None:
    """Send the current training step's metrics to the loggers, ahead of the time when Lightning would."""
    trainer._logger_connector.update_train_step_metrics()


def process_group_timeout(strategy: DeepSpeedStrategy) -> timedelta | None:
    """Return the `timeout` that the strategy was made with."""
    return strategy._timeout


class HookedCLI(LightningCLI):
    """A `LightningCLI` with public hooks in place of the private methods that a subclass needs.

    It does not read a checkpoint's hyperparameters, since Lightning would let those override the command line.
    """

    def add_other_subcommands(self, subcommands: Any) -> None:
        """Hook: add subcommands beside the trainer's, to jsonargparse's action for subcommands."""

    def describe_subcommand(self, subcommand: str) -> str:
        """Hook: return the line on one of the trainer's subcommands, for the list in the help."""
        return ""

    def needs_arguments(self, subcommand: str) -> bool:
        """Hook: return False to leave a subcommand's parser empty."""
        return True

    def add_subcommand_arguments(self, parser: LightningArgumentParser, subcommand: str) -> None:
        """Hook: add arguments that only one subcommand has."""

    def subcommand_parser(self, subcommand: str | None) -> LightningArgumentParser:
        """Return the parser of one of the trainer's subcommands."""
        return self._parser(subcommand)

    def instantiated(self, key: str) -> Any:
        """Return the object that was built from a section of the running subcommand's configuration."""
        return self._get(self.config_init, key)

    def _add_subcommands(self, parser: Any, **kwargs: Any) -> None:
        super()._add_subcommands(parser, **kwargs)
        for listed in parser._subcommands_action._choices_actions:
            listed.help = self.describe_subcommand(listed.dest)
        self.add_other_subcommands(parser._subcommands_action)

    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> LightningArgumentParser:
        if not self.needs_arguments(subcommand):
            return self.init_parser(**kwargs)
        parser = super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        self.add_subcommand_arguments(parser, subcommand)
        return parser

    def _parse_ckpt_path(self) -> None:
        pass


class HookedDeepSpeedStrategy(DeepSpeedStrategy):
    """A `DeepSpeedStrategy` with public hooks in place of the private names that a subclass needs."""

    @property
    def config_is_final(self) -> bool:
        """Whether the configuration is complete. Once this is set, Lightning adds nothing to it."""
        return self._config_initialized

    @config_is_final.setter
    def config_is_final(self, is_final: bool) -> None:
        self._config_initialized = is_final

    def init_deepspeed_distributed(self) -> None:
        """Start DeepSpeed's communication backend."""
        self._init_deepspeed_distributed()

    def create_engine(self, model: nn.Module, optimizer: Any, lr_scheduler: Any = None) -> tuple[Any, Any]:
        """Hook: call `deepspeed.initialize`, and return the engine and its optimiser."""
        return super()._setup_model_and_optimizer(model, optimizer, lr_scheduler)

    def _setup_model_and_optimizer(self, model: nn.Module, optimizer: Any, lr_scheduler: Any = None) -> tuple[Any, Any]:
        return self.create_engine(model, optimizer, lr_scheduler)
