"""The tuned model's own replies beside the reference's, since preferences often change how long a model goes on."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from lightning.pytorch.utilities import move_data_to_device

from datamodules.batching import ChatFormat
from datamodules.text import Example
from datamodules.text.batches import PromptBatch
from modules.backbone import Backbone, generate
from modules.backbone.replies import Reply
from modules.evaluation import mean_with_interval


@dataclass
class CountedReply(Reply):
    """A reply with its length."""

    tokens: int


@dataclass
class ReplyComparison:
    """The policy's and the reference's greedy reply to each prompt."""

    prompts: list[Example]
    replies: list[CountedReply]
    starts: list[CountedReply]

    def metrics(self) -> dict[str, float]:
        """Return the mean lengths and the shares that were cut, with the paired change in length."""
        metrics: dict[str, float] = {"replies/n": len(self.prompts)}
        for ending, replies in (("", self.replies), ("_start", self.starts)):
            metrics[f"replies/length{ending}"] = fmean(reply.tokens for reply in replies)
            metrics[f"replies/unfinished{ending}"] = fmean(not reply.finished for reply in replies)
        changes = [reply.tokens - start.tokens for reply, start in zip(self.replies, self.starts, strict=True)]
        groups = [prompt.opening for prompt in self.prompts]
        return metrics | mean_with_interval("replies/length_change", changes, groups)


def reply_greedily(backbone: Backbone, chat: ChatFormat, batches: Sequence[PromptBatch]) -> list[CountedReply]:
    """Reply to each prompt of the batches."""
    replies = []
    for batch in batches:
        batch = move_data_to_device(batch, backbone.model.device)
        written = generate(backbone, batch.rows, batch.tips, batch.limits, chat.stop_ids)
        replies += [CountedReply(*chat.read_reply(ids), len(ids)) for ids in written]
    return replies
