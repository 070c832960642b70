"""A model's replies to a batch of prompts, as text."""

from dataclasses import dataclass

from datamodules.batching import ChatFormat, Share
from datamodules.text.batches import PromptBatch
from modules.backbone.backbone import Backbone
from modules.backbone.generation import Choose, choose_greedily, generate


@dataclass
class Reply:
    """The text that a model generated for a prompt."""

    text: str
    finished: bool  # whether it ended before its limit


def write_replies(
    backbone: Backbone, chat: ChatFormat, share: Share[PromptBatch], choose: Choose = choose_greedily
) -> list[Reply]:
    """Reply to each prompt of a micro-batch, by default greedily. A filler gives no replies."""
    batch = share.batch
    replies = generate(backbone, batch.rows, batch.tips, batch.limits, chat.stop_ids, choose=choose)
    return [Reply(*chat.read_reply(ids)) for ids in replies[: share.size]]
