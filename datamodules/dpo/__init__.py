"""Data for DPO: pairs of replies, with the tokens of each reply marked."""

from datamodules.dpo.datamodule import DPODataModule

__all__ = ["DPODataModule"]
