"""The command line that every recipe shares: `fit`, `validate`, `test` and `predict`, each into a run folder."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import yaml
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from rich.console import Console

from datamodules.batching import WindowDataModule
from datamodules.errors import InputError
from modules.ranks import gather_in_order
from modules.tuner import Tuner
from recipes.runtime.arguments import Parser, expand_arguments, find_presets, flatten, in_full
from recipes.runtime.checkpoints import CheckpointOptions, Checkpoints, open_checkpoint
from recipes.runtime.commands.export import export
from recipes.runtime.footprint import memory_warning
from recipes.runtime.functions import Commands
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.monitors import Monitors
from recipes.runtime.report import Findings, Plot, plot_series
from recipes.runtime.run_folder import NAMED_CHECKPOINTS, START_ANEW, RunFolder
from recipes.runtime.scaling import keep_global_batch
from recipes.runtime.terminal import say
from recipes.runtime.trainer import TRAINER_DEFAULTS, trainer_arguments
from recipes.runtime.zero import ZeRO


class RecipeCLI(Commands, LightningCLI, ABC):
    """A recipe names its module and data module, and says what a run has found."""

    module_type: ClassVar[type[Tuner]]
    data_type: ClassVar[type[WindowDataModule]]
    defaults: ClassVar[dict[str, Any]] = {}  # the recipe's own, for the trainer
    loss_title: ClassVar[str] = "Loss per token"
    monitor_defaults: ClassVar[dict[str, Any]] = {"curvature.every_n_steps": 0}

    def __init_subclass__(cls) -> None:
        cls.recipe = cls.module_type.recipe

    def __init__(self, arguments: list[str]) -> None:
        self.arguments = expand_arguments(arguments, self.module_type)
        self.predictions: list[Any] = []
        super().__init__(
            self.module_type,
            self.data_type,
            trainer_defaults=TRAINER_DEFAULTS | self.defaults,
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            parser_class=Parser,
            parser_kwargs={"prog": f"python -m recipes.{self.recipe}", "description": self.__doc__},
        )

    @classmethod
    def call_other(cls, arguments: list[str]) -> None:
        cls(arguments)

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return {"export": partial(export, cls.module_type)}

    @classmethod
    def adapt_preset(cls, path: Path, parser: Parser) -> Path | str:
        """It is written for `fit`. A function takes the flags that it has, and the rest as `--fit` if it trains."""
        if "fit" in cls.functions():
            return path
        flags, known = dict(flatten(yaml.safe_load(path.read_bytes()))), parser.get_defaults()
        rest = {key: x for key, x in flags.items() if key not in known and not key.startswith(("curvature", "probes"))}
        return json.dumps(
            {key: x for key, x in flags.items() if key in known} | ({"fit": rest} if "fit" in known else {})
        )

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

    def describe_setting(self, data: str) -> str:
        tuning = {"lora": "LoRA", "qlora": "QLoRA", "full": "Full tuning"}[self.model.tuning]
        name = self.model.hparams["name"]
        subject = f"{tuning} on {name}" if self.subcommand == "fit" else f"Model: {self.checkpoint or name}"
        return f"{subject}. Data: {data}. Precision: {self.trainer.precision}."

    def introduce(self) -> None:
        """Say what is about to happen. The data has been read by now."""
        say(f"{self.describe()}\nRun folder: {self.folder.path}")

    def score(self) -> None:
        """What follows training."""
        if self.datamodule.has_split("test"):
            self.run_stage("test")

    def revalidate(self, missing: bool) -> None:
        """Validate the exported weights, unless training has ended by doing so."""
        if self.trainer.limit_val_batches and (missing or self.saver.exports_best):
            self.run_stage("validate")

    def plot_training(self) -> list[Plot]:
        return [plot_series(self.loss_title, self.metrics.several("train/loss", "val/loss"))]

    def run_stage(self, stage: str) -> None:
        options = {"fit": {}, "predict": {"return_predictions": True}}.get(stage, {"verbose": False})
        run = getattr(self.trainer, stage)
        outputs = run(self.model, datamodule=self.datamodule, ckpt_path=self.checkpoint, weights_only=True, **options)
        if stage == "predict":
            self.predictions = gather_in_order(outputs)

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
        parser.add_argument("--checkpoint", type=CheckpointOptions, default=CheckpointOptions())
        Monitors.add_arguments(parser, self.monitor_defaults)
        parser.link_arguments("model.chat", "data.chat", apply_on="instantiate")

    def _add_subcommands(self, parser: Any, **kwargs: Any) -> None:
        super()._add_subcommands(parser, **kwargs)
        self.list_functions(parser._subcommands_action)

    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> LightningArgumentParser:
        """Reading the signatures is slow, so only the subcommand that was asked for gets its flags."""
        if self.arguments[:1] != [subcommand] and self.subcommands().keys() & self.arguments[:1]:
            return self.init_parser(**kwargs)
        return super()._prepare_subcommand_parser(klass, subcommand, **kwargs)

    def _parse_ckpt_path(self) -> None:
        """`expand_arguments` has done this, in a way that lets flags win."""

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self.arguments)
        subcommand, settings = self.config.subcommand, self.settings
        if settings.preset and not any(argument.startswith("--preset") for argument in self.arguments):
            raise InputError("A configuration file cannot name a preset. Pass --preset on the command line.")
        self.checkpoint: Path | None = Path(settings.ckpt_path) if settings.ckpt_path else None
        if settings.ckpt_path not in NAMED_CHECKPOINTS:
            self.folder = RunFolder.new(settings.run_dir, self.recipe)
        else:
            earlier = RunFolder.earlier(settings.run_dir)
            self.folder = earlier if subcommand == "fit" else earlier.subfolder(subcommand)
            afresh = subcommand == "fit" and earlier.ended_before_saving
            self.checkpoint = None if afresh else earlier.find_checkpoint(settings.ckpt_path)
        self._stored = open_checkpoint(self.checkpoint) if self.checkpoint else {}

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        self.metrics = MetricsLog(self.folder, self._stored.get("global_step", 0))
        self.saver = Checkpoints(self.folder, self.metrics, self._get(self.config_init, "checkpoint"))
        self.monitors = Monitors(self._get(self.config_init, "curvature"), self._get(self.config_init, "probes"))
        given = self._get(self.config_init, "trainer")
        arguments = trainer_arguments(given, self.settings.cpu_bf16, self.metrics, self.saver)
        arguments["callbacks"] += [self.monitors.curvature, self.monitors.probes]
        for key in arguments.keys() & {"precision", "devices", "num_nodes"}:
            self.settings.trainer[key] = arguments[key]
        try:
            trainer = super().instantiate_trainer(**arguments | kwargs)
        except (TypeError, ValueError) as error:
            raise InputError(f"--trainer: {error}") from error
        # Only the first rank can tell: the others may start when it has begun to write.
        if trainer.is_global_zero and self.settings.ckpt_path not in NAMED_CHECKPOINTS:
            self.folder.require_empty()
        return trainer

    def fit(self, **kwargs: Any) -> None:
        self._run("fit")
        strategy, best = self.trainer.strategy, self.saver.exports_best
        self.checkpoint = Path(strategy.broadcast(str(self.folder.checkpoint("best")))) if best else None
        state = open_checkpoint(self.checkpoint)["state_dict"] if self.checkpoint else None
        state = state or strategy.lightning_module_state_dict()  # all ranks take part
        if best:
            self.monitors.refit(self.trainer, {"state_dict": state})
        if self.trainer.is_global_zero:
            with self.folder.staged("export") as path:
                self.model.export(path, state)
            self.monitors.save(self.folder)
        del state
        self.score()
        self._finish()

    def validate(self, **kwargs: Any) -> None:
        self._run("validate")
        self._finish()

    def test(self, **kwargs: Any) -> None:
        self._run("test")
        self._finish()

    def predict(self, **kwargs: Any) -> None:
        self._run("predict")
        self._finish()

    def _run(self, stage: str) -> None:
        # These checks come before any file is written, so that a mistake leaves no folder behind and alters none.
        trainer, data = self.trainer, self.datamodule
        if self._stored:
            self.model.check_checkpoint(self._stored, resuming=stage == "fit")
        data.setup(stage)
        if stage == "fit":
            if not data.has_split("val"):
                trainer.limit_val_batches = 0
            self.saver.check_options(trainer)
            self.monitors.check(self.model, data, self.arguments)
            if self._stored:
                trainer.num_sanity_val_steps = 0
                keep_global_batch(trainer, data, self._stored["window"]["size"])
        if isinstance(trainer.strategy, ZeRO):
            trainer.strategy.settle(trainer, data.batch_size)
        undo = self.folder.snapshot()
        self._begin()
        try:
            self.run_stage(stage)
        except (InputError, MisconfigurationException, ValueError) as error:  # Lightning checks some flags this late
            if trainer.is_global_zero and trainer.global_step in (0, self._stored.get("global_step")):
                undo()
            if "`val_check_interval`" in str(error):
                raise InputError(f"--trainer: {str(error).strip().partition('. ')[0]}.") from error
            raise

    @rank_zero_only
    def _begin(self) -> None:
        settings, trainer, data = self.settings.clone(), self.trainer, self.datamodule
        for key in ("preset", "run_dir", "ckpt_path", "weights_only", "verbose", "return_predictions"):
            settings.pop(key, None)
        for key, value in self.model.resolved_settings().items():
            settings.model[key] = value
        for key, value in settings.items():  # so that the run carries on from any working folder
            settings[key] = in_full(key, value)
        settings.data.batch_size = data.batch_size
        settings.trainer.accumulate_grad_batches = trainer.accumulate_grad_batches
        config = self._parser(self.subcommand).dump(settings, skip_validation=True)
        self.folder.require_same_run(config)
        if self.subcommand == "fit" and self._stored and self._stored["data"] != sorted(data.digests().values()):
            raise InputError(f"The data has changed since this run began. Restore it, {START_ANEW}.")
        self.folder.begin(self.recipe, self.config.subcommand, self.model.source, data.digests(), config)
        self.introduce()
        self.monitors.introduce()
        if self.subcommand == "fit" and (warning := memory_warning(self.model, trainer)):
            say(warning)
        if self.subcommand == "fit" and self.settings.ckpt_path:
            shares = f"{trainer.world_size} x {data.batch_size} x {trainer.accumulate_grad_batches}"
            say(
                f"Carrying on after step {self._stored['global_step']}, with the optimiser's state and the place in "
                f"the data. Ranks x batch size x accumulation: {shares}."
                if self._stored
                else "The run ended before its first checkpoint, so it starts over."
            )

    @rank_zero_only
    def _finish(self) -> None:
        findings, results = self.findings(), self.latest_figures()
        self.folder.write_json("results.json", results | (findings.results if findings else {}))
        sections = [*(findings.sections if findings else ())]
        if findings:
            self.folder.write_rows("predictions.jsonl", findings.records)
            Console().print(findings.summary)
        if "train/loss" in results:
            sections[-1:-1] = [*self.plot_training(), *self.monitors.sections(self.metrics)]
        if summary := self.monitors.summarise(results):
            print(summary)
        lead = " ".join(filter(None, [self.describe(), ending := self.saver.describe_ending(self.trainer)]))
        self.folder.write_report(f"glassfit: {self.recipe} {self.subcommand}", lead, sections)
        print(f"{ending}\nReport: {self.folder.path / 'report.html'}".lstrip())

    def latest_figures(self) -> dict[str, float]:
        """The last of each logged series. `val/loss` is that of the exported weights."""
        return self.metrics.latest() | ({"val/loss": self.saver.best_loss} if self.saver.exports_best else {})
