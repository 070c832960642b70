"""The text that every recipe reads: rows in the usual formats, rendered by a chat template and tokenised."""

from datamodules.text.batches import TextBatch
from datamodules.text.example import Conversation, Example, Passage

__all__ = ["Conversation", "Example", "Passage", "TextBatch"]
