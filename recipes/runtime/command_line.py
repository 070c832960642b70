"""Parsing the flags of `fit`, `validate`, `test` and `predict`, with the run, checkpoint or export that they name."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from datamodules.batching import WindowDataModule
from datamodules.errors import InputError, settings_spelled
from modules.lightning_internals import HookedCLI
from recipes.runtime.arguments import expand_arguments, find_presets, flatten
from recipes.runtime.brought_flags import MIXTURE_FLAGS, BroughtFlags
from recipes.runtime.checkpoints import CheckpointOptions, open_checkpoint
from recipes.runtime.config_files import has_stored_data_flags
from recipes.runtime.export import export
from recipes.runtime.flags import refuse_unused_flags
from recipes.runtime.flags.spelling import as_flag
from recipes.runtime.functions import Commands
from recipes.runtime.monitors import Monitors
from recipes.runtime.origin import Origin
from recipes.runtime.parser import Parser
from recipes.runtime.redrawing import report
from recipes.runtime.run_folder import NAMED_CHECKPOINTS, RunFolder
from recipes.runtime.trainer import TRAINER_DEFAULTS

_EXAMPLES = {
    "validate": "--model.name runs/first/export",
    "test": "--model.name runs/first/export",
    "predict": "--model.name runs/first/export",
    "export": "--run_dir runs/first",
    "report": "--run_dir runs/first",
}
_PURPOSES = {
    "fit": "Train, then score and export the model.",
    "validate": "Score a model on the validation split.",
    "test": "Score a model on the test split.",
    "predict": "Run a model on new input.",
}


class CommandLine(Commands, HookedCLI):
    """A LightningCLI that also takes presets, run folders and the settings of earlier runs."""

    module_type: ClassVar[Any]  # a `Tuner`, or for a recipe that only tests, a LightningModule with a `source`
    data_type: ClassVar[type[WindowDataModule]]
    examples: ClassVar[dict[str, str]] = {"fit": "--run_dir runs/first"}
    defaults: ClassVar[dict[str, Any]] = {}  # the recipe's own, for the trainer
    monitor_defaults: ClassVar[dict[str, Any]] = {"curvature.every_n_steps": 0}

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "module_type"):
            cls.recipe = cls.module_type.recipe

    @settings_spelled(as_flag)
    def __init__(self, arguments: list[str]) -> None:
        self.arguments = expand_arguments(arguments, self.module_type)
        with ExitStack() as self._at_exit:
            super().__init__(
                self.module_type,
                self.data_type,
                trainer_defaults=TRAINER_DEFAULTS | self.defaults,
                seed_everything_default=0,
                save_config_callback=None,
                auto_configure_optimizers=False,
                parser_class=Parser,
                parser_kwargs={"prog": f"python -m recipes.{self.recipe}", "description": self.overview()},
            )

    @classmethod
    def example(cls, subcommand: str) -> str:
        command = super().example(subcommand)
        return command if subcommand in cls.examples else f"{command} {_EXAMPLES.get(subcommand, '')}".strip()

    @classmethod
    def call_other(cls, arguments: list[str]) -> None:
        cls(arguments)

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return {"export": partial(export, cls.module_type), "report": report}

    @classmethod
    def adapt_preset(cls, path: Path, parser: Parser) -> Path | str:
        """Fit a preset, which is written for `fit`, to a function.

        That takes the flags that it has, and the rest as `--fit` if it trains.
        """
        if "fit" in cls.functions():
            return path
        flags = dict(flatten(yaml.safe_load(path.read_bytes())))
        known = parser.get_defaults()
        rest = {
            key: value
            for key, value in flags.items()
            if key not in known and not key.startswith(("curvature", "probes"))
        }
        return json.dumps(
            {key: value for key, value in flags.items() if key in known} | ({"fit": rest} if "fit" in known else {})
        )

    @property
    def settings(self) -> Any:
        """The subcommand's part of the configuration."""
        return self.config[self.config.subcommand]

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if isinstance(parser, Parser) and self.arguments:
            parser.example = self.example(self.arguments[0])
            parser.trains = self.arguments[0] == "fit"
            parser.description = self.__doc__ if parser.trains else _PURPOSES.get(self.arguments[0])
        presets = ", ".join(find_presets(self.recipe))
        parser.add_argument("--preset", type=str | None, help=f"Start from a shipped configuration: {presets}.")
        parser.add_argument("--run_dir", type=str | None, help="Where everything goes. By default, new under runs/.")
        parser.add_argument(
            "--cpu_bf16",
            type=bool | None,
            help="On a CPU with AVX-512 BF16, default to bf16-mixed. On a GPU that has bf16, it is the default anyway. "
            "By default only costom does so, for models of 100M parameters or more.",
        )
        parser.add_argument("--checkpoint", type=CheckpointOptions, default=CheckpointOptions())
        Monitors.add_arguments(parser, self.monitor_defaults)
        parser.link_arguments("model.chat", "data.chat", apply_on="instantiate")

    def add_other_subcommands(self, subcommands: Any) -> None:
        self.list_functions(subcommands)

    def describe_subcommand(self, subcommand: str) -> str:
        return _PURPOSES[subcommand]

    def needs_arguments(self, subcommand: str) -> bool:
        """Return whether this is the subcommand that was asked for. Reading the signatures of all would be slow."""
        return self.arguments[:1] == [subcommand] or not self.subcommands().keys() & self.arguments[:1]

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        asked = self.arguments[0] if self.subcommands().keys() & self.arguments[:1] else ""
        cast(Parser, self.subcommand_parser(asked) if asked else parser).remember_as(asked)
        self.config = parser.parse_args(self.arguments)
        subcommand = self.config.subcommand
        settings = self.settings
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
        self._at_exit.callback(self.folder.release)
        self._bring_data_flags(parser)
        refuse_unused_flags(
            self.unused_flags, subcommand, self.subcommand_parser(subcommand), self.arguments[1:], self.settings
        )
        if subcommand != "fit":  # a run's configuration may name vectors, a function and mixed files that are gone
            self.settings.traits.paths = None
            self.settings.traits.label.function = None
            for flag in set(MIXTURE_FLAGS).intersection(vars(self.settings.data)):
                self.settings.data[flag] = None

    def _bring_data_flags(self, parser: LightningArgumentParser) -> None:
        """Parse again after the data flags of the model's own run, if that was one of this recipe."""
        subcommand = self.arguments[0]
        flags = self.arguments[1:]
        if self.checkpoint:
            self._origin = Origin.of_checkpoint(self.checkpoint, self._stored)
        else:
            self._origin = Origin.of_model(self.settings.model.name)
        self._brought = BroughtFlags()
        if has_stored_data_flags(flags) and not self.checkpoint:
            return
        self._brought = BroughtFlags.from_run(self._origin, self.recipe, self.subcommand_parser(subcommand), flags)
        if self._brought.data and (self._brought.same_data or self.checkpoint or subcommand != "fit"):
            self.arguments = [subcommand, *self._brought.arguments, *flags]
            self.config = parser.parse_args(self.arguments)
