"""The command line that every recipe shares: `fit`, `validate`, `test` and `predict`, each into a run folder."""

import json
import logging
import sys
import warnings
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import transformers
from lightning import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from rich.console import Console

from callbacks import Progress
from datamodules.errors import InputError, require_at_least
from modules.evaluation import gather_in_order
from modules.tuner import Tuner
from recipes.runtime.arguments import Parser, expand_arguments, find_presets
from recipes.runtime.checkpoints import LastCheckpoint, peek_at_checkpoint
from recipes.runtime.machine import describe_machine, fitting_precision
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.report import Findings, plot_series, render_report
from recipes.runtime.run_folder import LAST_CHECKPOINT, RUN_FORMAT, RunFolder

_TRAINER_DEFAULTS = {
    "devices": 1,
    "max_epochs": 1,
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 1,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "use_distributed_sampler": False,  # the loaders deal out their own rows, and repeat none
}


class RecipeCLI(LightningCLI, ABC):
    """A recipe names its module and data module, and says what a run has found."""

    recipe: ClassVar[str]
    module_type: ClassVar[type[Tuner]]
    data_type: ClassVar[type[LightningDataModule]]

    def __init__(self, arguments: list[str]) -> None:
        self.arguments = expand_arguments(arguments, self.recipe)
        self.predictions: list[Any] = []
        super().__init__(
            self.module_type,
            self.data_type,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            parser_class=Parser,
            parser_kwargs={"prog": f"python -m recipes.{self.recipe}", "description": self.__doc__},
        )

    @classmethod
    def main(cls, arguments: list[str] | None = None) -> None:
        """Run, and end a user's mistake in one line."""
        for name in ("lightning.pytorch", "lightning.fabric"):  # banners and tips; warnings still show
            logging.getLogger(name).setLevel(logging.WARNING)
        # Lightning 2.6 itself makes this deprecated call, for any loader at all.
        warnings.filterwarnings("ignore", message=r".*isinstance\(treespec, LeafSpec\)")
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        try:
            cls(sys.argv[1:] if arguments is None else arguments)
        except (InputError, MisconfigurationException, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            raise SystemExit(2) from error

    @property
    def settings(self) -> Any:
        """The subcommand's part of the configuration."""
        return self.config[self.config.subcommand]

    @abstractmethod
    def describe(self) -> str:
        """A sentence or two on what is being run."""

    @abstractmethod
    def findings(self) -> Findings | None:
        """What was scored or predicted, if anything."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        presets = ", ".join(find_presets(self.recipe))
        parser.add_argument("--preset", type=str | None, help=f"Start from a shipped configuration: {presets}.")
        parser.add_argument("--run_dir", type=str | None, help="Where everything goes. By default, new under runs/.")
        parser.add_argument(
            "--cpu_bf16",
            type=bool,
            default=False,
            help="On a CPU with AVX-512 BF16, default to bf16-mixed. On a GPU that has bf16, it is the default anyway.",
        )
        parser.link_arguments("model.chat", "data.chat", apply_on="instantiate")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self.arguments)
        settings = self.settings
        if settings.preset and not any(argument.startswith("--preset") for argument in self.arguments):
            raise InputError("A configuration file cannot name a preset. Pass --preset on the command line.")
        self.checkpoint = settings.ckpt_path
        if self.checkpoint == "last":
            earlier = RunFolder.earlier(settings.run_dir)
            self.checkpoint = earlier.path / LAST_CHECKPOINT
            self.folder = earlier if self.config.subcommand == "fit" else earlier.subfolder(self.config.subcommand)
        else:  # other ranks write nothing, and start when the first has already begun to
            first = getattr(rank_zero_only, "rank", 0) == 0
            self.folder = RunFolder.new(settings.run_dir if first else None, self.recipe)
        self._stored = peek_at_checkpoint(Path(self.checkpoint)) if self.checkpoint else None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self._get(self.config_init, "trainer")
        require_at_least(1, "trainer", accumulate_grad_batches=given.accumulate_grad_batches)
        self.metrics = MetricsLog(self.folder, (self._stored or {}).get("global_step", 0))
        tensorboard = TensorBoardLogger(self.folder.path, name="tensorboard", version="", default_hp_metric=False)
        loggers = [self.metrics, *([] if given.logger is False else [tensorboard]), *_listed(given.logger, Logger)]
        callbacks = _listed(given.callbacks, Callback)
        if given.enable_checkpointing is not False:
            callbacks.append(LastCheckpoint(self.folder, self.metrics))
        if given.enable_progress_bar is not False and not _listed(callbacks, ProgressBar):
            callbacks.append(Progress())
        if any(name in str(given.strategy).lower() for name in ("deepspeed", "fsdp", "spawn", "fork")):
            raise InputError("--trainer.strategy: only one process and ddp are supported.")
        precision = given.precision or fitting_precision(given.accelerator, self.settings.cpu_bf16)
        self.settings.trainer.precision = precision
        try:
            return super().instantiate_trainer(
                logger=loggers, callbacks=callbacks, precision=precision, default_root_dir=self.folder.path, **kwargs
            )
        except ValueError as error:
            raise InputError(f"--trainer: {error}") from error

    def fit(self, **kwargs: Any) -> None:
        self._run("fit")
        if self.trainer.is_global_zero:
            with self.folder.staged("export") as path:
                self.model.export(path)
        if self.datamodule.has_split("test"):
            self.trainer.test(self.model, datamodule=self.datamodule, verbose=False)
        self._finish()

    def validate(self, **kwargs: Any) -> None:
        self._run("validate", verbose=False)
        self._finish()

    def test(self, **kwargs: Any) -> None:
        self._run("test", verbose=False)
        self._finish()

    def predict(self, **kwargs: Any) -> None:
        self.predictions = gather_in_order(self._run("predict", return_predictions=True))
        self._finish()

    def _run(self, stage: str, **options: Any) -> Any:
        # Both checks come before any file is written, so that a mistake leaves no folder behind and alters none.
        if self._stored is not None:
            self.model.check_checkpoint(self._stored)
        self.datamodule.setup(stage)
        if stage == "fit" and not self.datamodule.has_split("val"):
            self.trainer.limit_val_batches = 0
        self._begin()
        run = getattr(self.trainer, stage)
        return run(self.model, datamodule=self.datamodule, ckpt_path=self.checkpoint, weights_only=True, **options)

    @rank_zero_only
    def _begin(self) -> None:
        settings = self.settings.clone()
        for key in ("preset", "run_dir", "ckpt_path", "weights_only", "verbose", "return_predictions"):
            settings.pop(key, None)
        for key, value in self.model.export_settings().items():  # such as layers that were left to their defaults
            if key in settings.model:
                settings.model[key] = value
        config = self._parser(self.subcommand).dump(settings, skip_validation=True)
        self.folder.require_same_run(config, self.datamodule.digests())
        source = self.model.source
        run = {
            "format_version": RUN_FORMAT,
            "recipe": self.recipe,
            "subcommand": self.subcommand,
            **describe_machine(),
            "model": {"name": source.name, "base": source.base, "revision": source.revision},
            "data": self.datamodule.digests(),
        }
        self.folder.write_text("config.yaml", config)
        self.folder.write_json("run.json", run)
        print(f"{self.describe()}\nRun folder: {self.folder.path}", file=sys.stderr)

    @rank_zero_only
    def _finish(self) -> None:
        findings = self.findings()
        losses = {name: points for name in ("train/loss", "val/loss") if (points := self.metrics.series(name))}
        latest = {name: points[-1][1] for name, points in losses.items()}
        self.folder.write_json("results.json", latest | (findings.results if findings else {}))
        sections = [*(findings.sections if findings else ())]
        if findings:
            lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in findings.records)
            self.folder.write_text("predictions.jsonl", "".join(lines))
            Console().print(findings.summary)
        if "train/loss" in losses:
            sections.insert(len(sections) - 1, plot_series("Loss per token", losses))
        listings = {name: (self.folder.path / name).read_text("utf-8") for name in ("config.yaml", "run.json")}
        title = f"glassfit: {self.recipe} {self.subcommand}"
        self.folder.write_text("report.html", render_report(title, self.describe(), sections, listings))
        print(f"Report: {self.folder.path / 'report.html'}")


def _listed(value: Any, kind: type) -> list[Any]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, kind)]
