"""Data for PPO: prompts, in rounds."""

from datamodules.ppo.datamodule import PromptDataModule
from datamodules.ppo.rounds import Prompt, Round, Turn

__all__ = ["Prompt", "PromptDataModule", "Round", "Turn"]
