"""The subcommands of `python -m recipes.anneal`."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import yaml

from datamodules import InputError
from datamodules.values.datamodule import BenchmarkDataModule
from modules.anneal.benchmark_scorer import BenchmarkScorer
from modules.evaluation.choices import score_choices
from recipes.anneal.benchmark_report import report_choices
from recipes.anneal.flags import unused_flags
from recipes.anneal.pipeline import fit
from recipes.anneal.study import study
from recipes.anneal.teaching import scenarios, traces
from recipes.runtime import Findings, RecipeCLI
from recipes.runtime.parser import Parser


class AnnealRecipe(RecipeCLI):
    """Teach a model to reason through conflicts of values, and measure its curvature and its moral judgement."""

    module_type = BenchmarkScorer
    data_type = BenchmarkDataModule
    unused_flags = staticmethod(unused_flags)
    examples: ClassVar = {
        "scenarios": "--teacher.url http://localhost:8000/v1 --teacher.name NAME --run_dir runs/new",
        "traces": "--teacher.url http://localhost:8000/v1 --teacher.name NAME --run_dir runs/traces",
        "fit": "--arm annealing --data.path runs/traces --run_dir runs/arm",
        "test": "--model.name runs/arm/export --data.source mmlu_moral_scenarios",
        "study": "--run_dir runs/study",
    }

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {"test": RecipeCLI.subcommands()["test"]}

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return {"scenarios": scenarios, "traces": traces, "fit": fit, "study": study}

    @classmethod
    def adapt_preset(cls, path: Path, parser: Parser) -> Path | str:
        if "seeds" in yaml.safe_load(path.read_bytes()) and "seeds" not in parser.get_defaults():
            raise InputError(f"The preset {path.stem} is for `study`.")
        return super().adapt_preset(path, parser)

    def before_test(self) -> None:
        if str(self.settings.trainer.limit_test_batches) not in ("None", "1.0"):
            raise InputError("--trainer.limit_test_batches would keep only the shortest items. Pass --data.count.")

    def describe(self) -> str:
        return self.describe_setting(self.datamodule.describe())

    def findings(self) -> Findings:
        data = self.datamodule
        choices = self.model.choices(data.items)
        items = data.items[: len(choices)]
        results = score_choices(items, choices) | {"test/truncated": data.truncated}
        return report_choices(data.describe(), items, choices, results)
