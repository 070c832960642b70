"""Data for supervised fine-tuning: conversations and plain text, in the usual formats."""

from datamodules.sft.datamodule import SFTDataModule
from datamodules.text.batches import TextBatch
from datamodules.text.example import Conversation, Example, Passage

__all__ = ["Conversation", "Example", "Passage", "SFTDataModule", "TextBatch"]
