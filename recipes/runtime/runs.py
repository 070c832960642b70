"""Beginning and finishing a run: what every subcommand writes to its folder and prints."""

from dataclasses import dataclass
from typing import Any

import yaml
from rich.console import Console

from datamodules import InputError
from modules.backbone import ModelSource
from recipes.runtime.arguments import flatten
from recipes.runtime.changeable_settings import require_same_study
from recipes.runtime.report import Findings
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.terminal import say
from recipes.runtime.version1_configs import upgraded


@dataclass
class Run:
    """One run of a subcommand. A function that takes one, as `run`, gains --run_dir, --preset and --seed_everything.

    Attributes:
        folder: Where everything goes.
        recipe: The recipe's name.
        subcommand: The subcommand's name.
        config: The text of config.yaml.
        seed: The value of --seed_everything.
        typed_flags: The names of the flags on the command line of a new run.
        resumes: Whether it continues an earlier run in the same folder.
    """

    folder: RunFolder
    recipe: str
    subcommand: str
    config: str
    seed: int = 0
    typed_flags: tuple[str, ...] = ()
    resumes: bool = False

    def begin(self, model: ModelSource | None = None, digests: dict[str, str] | None = None, lead: str = "") -> None:
        """Claim the folder, write run.json and config.yaml, and print `lead`.

        Call this once the input has been checked, so that a mistake leaves no folder behind.
        """
        self.folder.claim(new=not self.resumes)
        self.folder.begin(self.recipe, self.subcommand, model, digests or {}, self.config)
        say(f"{lead}\nRun folder: {self.folder.path}".lstrip())

    def finish(self, lead: str, findings: Findings, remarks: str = "") -> None:
        """Write the results, the predictions and the report. Print the summary, any remarks and the report's path."""
        self.folder.write_json("results.json", findings.results)
        if findings.records is not None:
            self.folder.write_rows("predictions.jsonl", findings.records)
        self.folder.write_report(
            f"glassfit: {' '.join(dict.fromkeys([self.recipe, self.subcommand]))}", lead, findings.sections
        )
        for table in filter(None, [findings.summary, *findings.further_summaries]):
            Console().print(table)
        print(f"{remarks}\nReport: {self.folder.path / 'report.html'}".lstrip())


class LongRun(Run):
    """A run that resumes when it is started again in its folder, with the settings that it began with."""

    def begin(self, model: ModelSource | None = None, digests: dict[str, str] | None = None, lead: str = "") -> None:
        path = self.folder.path
        finished = (path / "results.json").exists()
        if finished:
            stored = _flags_in((path / "config.yaml").read_bytes())
            advice = "Leave them out, or choose another --run_dir"
            require_same_study(stored, _flags_in(self.config), f"{path} has finished", advice)
        has_stages = any(path.glob("*/**/config.yaml"))
        if (finished or has_stages) and sorted(self.folder.about["data"].values()) != sorted((digests or {}).values()):
            raise InputError(f"The data has changed since {path} began. Restore it, or choose another --run_dir.")
        self.resumes = self.folder.holds(self.recipe, self.subcommand)
        super().begin(model, digests, lead)


def _flags_in(config: str | bytes) -> dict[str, Any]:
    return dict(flatten(upgraded(yaml.safe_load(config))))
