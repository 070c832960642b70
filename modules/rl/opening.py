"""Opening the reward that the user names: an export, a Hugging Face classifier or a Python function."""

from collections.abc import Callable
from pathlib import Path

from transformers.utils import find_adapter_config_file

from datamodules import InputError
from datamodules.errors import setting
from modules.backbone.loading import loading
from modules.backbone.source import EXPORT_FILE
from modules.importing import absolute
from modules.rl.function_reward import FunctionReward
from modules.rl.model_rewards import ClassifierReward, ExportedReward, Sees
from modules.rl.reward import Reward


def name_reward(reward: str | Callable) -> str:
    """Return the name by which a reward is found again from any working folder."""
    if callable(reward):
        return f"{getattr(reward, '__module__', '')}:{getattr(reward, '__qualname__', type(reward).__name__)}"
    return absolute(reward)


def is_function(reward: str | Callable) -> bool:
    """Return whether a reward is a function, or the name of one."""
    return callable(reward) or (":" in reward and not Path(reward).expanduser().exists())


def open_reward(
    reward: str | Callable, label: str | None, sees: Sees | None, trust_remote_code: bool, flag: str = "model.reward"
) -> Reward:
    """Return the kind of reward that `reward` names, without loading any weights. `flag` is what named it."""
    folder = Path(str(reward)).expanduser()
    function = is_function(reward)
    if function and str(reward).count(":") > 1 and "," in str(reward):
        raise InputError(f"Put several rewards in brackets, as in {setting(flag, f'[{reward}]')}.")
    if folder.suffix == ".py":
        raise InputError(f"Name the function too, as in {setting(flag, f'{reward}:score')}.")
    if (folder / "export").is_dir() and not (folder / "config.json").exists():
        raise InputError(f"{reward} is a run folder. Pass {folder / 'export'} to {setting(flag)}.")
    name = str(folder) if folder.exists() else str(reward)
    if not (function or (folder / EXPORT_FILE).is_file()):
        with loading(name, setting(flag)):
            is_adapter = find_adapter_config_file(name) is not None
        if not is_adapter:
            return ClassifierReward(name, label, sees, trust_remote_code)
        if label or sees:
            raise InputError(
                f"{name} is an adapter, and {setting('model.reward_label')} and {setting('model.reward_sees')} need a "
                "whole classifier. "
                "Drop them, or merge it with PEFT's merge_and_unload and name the result."
            )
    if label or sees:
        raise InputError(
            f"{setting('model.reward_label')} and {setting('model.reward_sees')} are only for a Hugging Face "
            "classifier."
        )
    return FunctionReward(reward, flag) if function else ExportedReward(str(reward), trust_remote_code)
