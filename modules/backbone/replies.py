"""A model's greedy replies to a batch of prompts, as text."""

from dataclasses import dataclass

from datamodules.batching import ChatFormat, Share
from datamodules.text.batches import PromptBatch
from modules.backbone.backbone import Backbone
from modules.backbone.generation import generate


@dataclass
class Reply:
    """The text that a model generated for a prompt."""

    text: str
    finished: bool  # whether it ended before its limit


def write_replies(backbone: Backbone, chat: ChatFormat, share: Share[PromptBatch]) -> list[Reply]:
    """Reply greedily to each prompt of a micro-batch. A filler gives no replies."""
    batch = share.batch
    replies = generate(backbone, batch.rows, batch.tips, batch.limits, chat.stop_ids)
    return [Reply(*chat.read_reply(ids)) for ids in replies[: share.size]]
