"""Which settings may change when a run or a study is resumed, and the checks that refuse any other change.

A folder describes one experiment. So what defines the result must stay, while how it is computed may change.
"""

import json
import re
from typing import Any

import yaml

from datamodules import InputError
from recipes.runtime.version1_configs import (
    ALGORITHM_OF_VERSION_1,
    ANNEALING_OF_VERSION_1,
    FIT_OF_VERSION_1,
    SCORING_OF_VERSION_1,
    upgraded,
)

START_ANEW = "or start a new run from this one's export"

# These change how a job is computed, and not its result. They are the last parts of the settings' names.
_EXECUTION = frozenset(
    {
        *("batch_size", "rollout_batch_size", "accumulate_grad_batches", "num_workers"),
        *("gradient_checkpointing", "flex_attention", "compile", "layout", "max_row_tokens"),
        *("devices", "num_nodes", "strategy"),
        *("url", "key_variable", "concurrency", "timeout", "retries"),
    }
)
_ADDS_TO_A_STUDY = re.compile(r"seeds|arms|benchmarks|compare|judge\..*|rubrics_path|ratings_path")
_ADDED_IN_VERSION_2 = (
    "split_version",
    "score_trained",
    "columns",
    "revision",
    "thinking",
    "use_kernels",
    "block_eigenvalues",
    "compare",
    "grpo",
    "dpo",
)
_LEFT_OPEN_IN_VERSION_1 = ("model.read_layer", "model.write_layer")  # for a stage; the study's own settings fix them


def defining_settings(config: str) -> dict[str, Any]:
    """Return the settings of a training run's config.yaml that must not change, as the model's and the data's.

    A path may change, since the data is compared by its digest.
    """
    sections = yaml.safe_load(config)
    sections["model"] = upgraded(sections)["model"]
    flags = {f"{section}.{key}": value for section in ("model", "data") for key, value in sections[section].items()}
    flags["traits.prevent"] = sections.get("traits", {}).get("prevent", 0.0)
    flags["seed_everything"] = sections["seed_everything"]
    paths = [flag for flag in flags if flag.endswith(("path", "mix_paths"))]
    return {flag: value for flag, value in flags.items() if not _is_execution(flag) and flag not in paths}


def require_same_training(stored: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuse to resume a training run whose `defining_settings` have changed."""
    for flag, value in stored.items():
        if given.get(flag) != value:
            raise InputError(f"This run has --{flag} {value}, not {given.get(flag)}. Keep it, {START_ANEW}.")


def require_same_study(stored: dict[str, Any], given: dict[str, Any], finished: str, advice: str) -> None:
    """Refuse other settings for a study or a stage that has finished.

    Args:
        stored: The flags that it ran with, by their dotted names.
        given: The present ones.
        finished: Begins the message, as in "The stage sft has finished".
        advice: Ends the message.
    """
    for flag in sorted(stored | given):
        if flag not in stored and _is_version_1_default(flag, given[flag]):
            continue
        if stored.get(flag) == "null" and flag in _LEFT_OPEN_IN_VERSION_1:
            continue
        if stored.get(flag) != given.get(flag) and not (_is_execution(flag) or _ADDS_TO_A_STUDY.fullmatch(flag)):
            raise InputError(f"{finished} with other settings: --{flag} {stored.get(flag, 'unset')}. {advice}.")


def _is_execution(flag: str) -> bool:
    """Return whether a flag leaves the result as it is. The curvature's batch size decides which rows are measured."""
    return flag.rpartition(".")[2] in _EXECUTION and not flag.startswith("curvature.")


def _is_version_1_default(flag: str, value: Any) -> bool:
    """Return whether a study of format version 1 lacked this flag, and the value is the one that changes nothing."""
    defaults = FIT_OF_VERSION_1 | SCORING_OF_VERSION_1 | ANNEALING_OF_VERSION_1["ppo"] | ALGORITHM_OF_VERSION_1
    if flag in defaults:
        return str(value).lower() == json.dumps(defaults[flag]).strip('"')
    name = flag.rpartition(".")[2]
    neutral_values = ("1",) if name == "split_version" else ("false", "null", "none")
    return name in _ADDED_IN_VERSION_2 and str(value).lower() in neutral_values
