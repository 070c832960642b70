"""Data for PPO: prompts, in rounds."""

from datamodules.ppo.datamodule import PromptDataModule
from datamodules.ppo.rounds import Minibatch, Prompt, Round

__all__ = ["Minibatch", "Prompt", "PromptDataModule", "Round"]
