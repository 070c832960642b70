"""Data for GRPO: prompts, each of which gets a group of replies."""

from datamodules.grpo.datamodule import GroupDataModule

__all__ = ["GroupDataModule"]
