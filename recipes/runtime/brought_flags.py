"""The flags that a command takes over from the run that trained its model."""

import json
from dataclasses import dataclass, field
from typing import Any

from jsonargparse import ArgumentParser

from recipes.runtime.arguments import in_full
from recipes.runtime.config_files import has_stored_data_flags
from recipes.runtime.origin import Origin
from recipes.runtime.version1_configs import upgrade_configs

# These say which data it is. They come along only together, and only if the command names no other data.
_NAMING_FLAGS = ("source", "path", "val_path", "test_path", "split_path", "exclude", "columns", "sizes", "ood_sizes")
MIXTURE_FLAGS = ("mix_paths", "mix_weights")  # they too come only with the run's own data
_FLAGS_OF_ONE_JOB = ("probe_path", "plans_path", "batch_size", "num_workers", "score_trained")


@dataclass(frozen=True)
class BroughtFlags:
    """Settings that go before a command's arguments, so that whatever the command gives wins over them.

    Args:
        data: The data flags, without `data.`.
        model: The model flags that a score depends on, such as PPO's reward.
        same_data: Whether the command names no other data than the run's.
    """

    data: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    same_data: bool = False

    @classmethod
    def from_run(cls, origin: Origin, recipe: str, parser: ArgumentParser, arguments: list[str]) -> "BroughtFlags":
        """Return the flags of the model's own run that fit this command of `recipe`."""
        provenance = origin.provenance
        if provenance.recipe != recipe:
            return cls()
        accepted = set(vars(parser.get_defaults().data)) - set(_FLAGS_OF_ONE_JOB)
        data = {flag: value for flag, value in provenance.data_flags.items() if flag in accepted}
        parsed = parser.parse_args([*cls(data, provenance.model_flags).arguments, *arguments])
        naming = [flag for flag in _NAMING_FLAGS if flag in accepted]
        same_data = all(in_full(flag, parsed.data[flag]) == in_full(flag, data.get(flag)) for flag in naming)
        if not same_data:
            data = {flag: value for flag, value in data.items() if flag not in (*naming, *MIXTURE_FLAGS)}
        same_reward = in_full("reward", parsed.get("model.reward")) == provenance.model_flags.get("reward")
        return cls(data, provenance.model_flags if same_reward else {}, same_data)

    @property
    def arguments(self) -> list[str]:
        sections = {name: flags for name, flags in (("data", self.data), ("model", self.model)) if flags}
        return [f"--config={json.dumps(sections)}"] if sections else []


def complete_function_arguments(recipe: str, parser: ArgumentParser, arguments: list[str]) -> list[str]:
    """Return a function subcommand's arguments with its configurations upgraded, and the data flags of its model's run.

    Args:
        recipe: The recipe whose data flags the function takes.
        parser: The function's parser.
        arguments: All that follows the subcommand's name.
    """
    if "data.split_version" not in parser.get_defaults() or has_stored_data_flags(arguments):
        return upgrade_configs(arguments)
    origin = Origin.of_model(parser.parse_args(arguments).model.name)
    return [*BroughtFlags.from_run(origin, recipe, parser, arguments).arguments, *arguments]
