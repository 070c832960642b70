"""Data for supervised fine-tuning: conversations and plain text, in the usual formats."""

from datamodules.sft.datamodule import SFTDataModule
from datamodules.text.batches import TextBatch

__all__ = ["SFTDataModule", "TextBatch"]
