"""Dialogues with questions on the speakers' beliefs, desires and intentions."""

from datamodules.tom.datamodule import ToMDataModule
from datamodules.tom.scene import Question, Scene

__all__ = ["Question", "Scene", "ToMDataModule"]
