"""What a subcommand that is a function gets of its run: the folder, the seed, and a way to begin and finish."""

import re
from dataclasses import dataclass
from typing import Any

import yaml
from rich.console import Console

from datamodules import InputError
from modules.backbone import ModelSource
from recipes.runtime.arguments import flatten
from recipes.runtime.report import Findings
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.terminal import say

# What adds to a job, or changes only how it is carried out.
_MAY_CHANGE = re.compile(
    r"seeds|arms|benchmarks|judge\..*|rubrics_path|ratings_path|.*\b(url|key_variable|concurrency|timeout|retries|"
    r"(rollout_)?batch_size|accumulate_grad_batches|gradient_checkpointing|layout|max_row_tokens|num_workers|devices|"
    r"num_nodes|strategy)"
)
_ADDED_IN_VERSION_2 = ("split_version", "score_trained", "columns", "revision", "thinking", "use_kernels")


@dataclass
class Run:
    """A function that takes one, as `run`, gains --run_dir, --preset and --seed_everything."""

    folder: RunFolder
    recipe: str
    subcommand: str
    config: str
    seed: int = 0
    typed_flags: tuple[str, ...] = ()  # the names of those on the command line of a new run

    def begin(self, model: ModelSource | None = None, digests: dict[str, str] | None = None, lead: str = "") -> None:
        """Call this once the input has been checked, so that a mistake leaves no folder behind."""
        self.folder.claim(new=not isinstance(self, LongRun) or not self.folder.holds(self.recipe, self.subcommand))
        self.folder.begin(self.recipe, self.subcommand, model, digests or {}, self.config)
        say(f"{lead}\nRun folder: {self.folder.path}".lstrip())

    def finish(self, lead: str, findings: Findings) -> None:
        self.folder.write_json("results.json", findings.results)
        if findings.records:
            self.folder.write_rows("predictions.jsonl", findings.records)
        self.folder.write_report(f"glassfit: {self.recipe} {self.subcommand}", lead, findings.sections)
        self.folder.release()
        Console().print(findings.summary)
        print(f"Report: {self.folder.path / 'report.html'}")


class LongRun(Run):
    """Started again in its folder, it takes the settings that it began with, and carries on."""

    def begin(self, model: ModelSource | None = None, digests: dict[str, str] | None = None, lead: str = "") -> None:
        path = self.folder.path
        if finished := (path / "results.json").exists():
            old, new = (dict(flatten(yaml.safe_load(x))) for x in ((path / "config.yaml").read_bytes(), self.config))
            require_same(old, new, f"{path} has finished", "Leave them out, or choose another --run_dir")
        if finished or any(path.glob("*/**/config.yaml")):
            stored = self.folder.about["data"]
            if sorted(stored.values()) != sorted((digests or {}).values()):
                raise InputError(f"The data has changed since {path} began. Restore it, or choose another --run_dir.")
        super().begin(model, digests, lead)


def require_same(old: dict[str, Any], new: dict[str, Any], what: str, mend: str) -> None:
    for flag in sorted(old | new):
        if flag not in old and _as_in_version_1(flag, new[flag]):
            continue
        if old.get(flag) != new.get(flag) and (flag.startswith("curvature.") or not _MAY_CHANGE.fullmatch(flag)):
            raise InputError(f"{what} with other settings: --{flag} {old.get(flag, 'unset')}. {mend}.")


def _as_in_version_1(flag: str, value: Any) -> bool:
    """Whether this is a flag that a study of format version 1 did not have, with the value that changes nothing."""
    name, text = flag.rpartition(".")[2], str(value).lower()
    return name in _ADDED_IN_VERSION_2 and text in (("1",) if name == "split_version" else ("false", "null", "none"))
