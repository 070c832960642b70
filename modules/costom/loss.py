"""The bridge's loss: the paper's cross-entropy on the answers, and our three further terms."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import kl_div, softplus

from datamodules.errors import require_at_least
from datamodules.tom.batches import ReplyBatch
from datamodules.tom.lessons import LessonBatch, LossInputs
from modules.backbone import ModelSource
from modules.costom.bridge import Bridge
from modules.loss import Loss

DEFAULT_ANCHOR = 3.0
DEFAULT_CONTRAST = 3.0
DEFAULT_TURNS = 0.1
TWIN_WEIGHT = 2.0  # of the terms on twins, beside a question's cross-entropy among its choices


@dataclass(frozen=True)
class LossWeights:
    """The weights of the terms beside the answers' cross-entropy. `CoSToM` describes them."""

    anchor: float
    contrast: float
    turns: float

    @property
    def loss_inputs(self) -> LossInputs:
        return LossInputs(wrong_choices=self.contrast > 0, anchor_turn=self.anchor > 0, turns=self.turns > 0)


def resolve_loss_weights(
    source: ModelSource, anchor: float | None, contrast: float | None, turns: float | None
) -> LossWeights:
    """Fill in the weights that are None. An anchor of 0 alone asks for the paper's loss, so the others are 0 too."""
    exported = source.settings if source.adapter and anchor != 0 else {}
    if anchor is None:
        anchor = exported.get("anchor", 0.0 if source.adapter else DEFAULT_ANCHOR)  # format version 1 had none
    if contrast is None:
        contrast = exported.get("contrast", DEFAULT_CONTRAST if anchor else 0.0)
    if turns is None:
        turns = exported.get("turns", DEFAULT_TURNS if anchor else 0.0)
    require_at_least(0, "model", anchor=anchor, contrast=contrast, turns=turns)
    return LossWeights(float(anchor), float(contrast), float(turns))


def answer_loss(bridge: Bridge, batch: ReplyBatch) -> Loss:
    """Return the cross-entropy on each answer's tokens, and on the token that ends it."""
    log_probs = bridge.log_probs(batch)
    return Loss(-log_probs.sum(), len(log_probs))


def lesson_loss(bridge: Bridge, batch: LessonBatch, weights: LossWeights) -> Loss:
    """Return the weighted sum of all terms, from one pass of the bridge. Its count is that of the answers' tokens."""
    targets = batch.targets
    terms = {}
    if batch.anchor_turns:
        with torch.no_grad():
            reader = bridge.text_reader.log_distributions(batch.anchor_turns)[batch.anchor_turns.targets.index]
        distributions = bridge.log_distributions(batch)
        log_probs = distributions[targets.index, targets.tokens]
        terms["anchor"] = divergences(reader, distributions[targets.index[-len(reader) :]]).sum()
    else:
        log_probs = bridge.log_probs(batch)
    answers = -log_probs[: batch.answer_tokens].sum()
    if weights.turns:
        terms["turns"] = -log_probs[batch.answer_tokens :][: batch.turn_tokens].sum()
    if weights.contrast:
        terms["contrast"] = _contrast(targets.totals(log_probs), batch)
    total = answers + sum(getattr(weights, name) * term for name, term in terms.items())
    return Loss(total, batch.answer_tokens, {"answer_loss": answers} | terms)


def divergences(reader: Tensor, bridge: Tensor) -> Tensor:
    """Return KL(reader ‖ bridge) at each token, from log-probabilities of shape [tokens, vocabulary]."""
    return kl_div(bridge, reader, reduction="none", log_target=True).sum(-1)


def _contrast(replies: Tensor, batch: LessonBatch) -> Tensor:
    """Return the cross-entropy among each question's choices, plus logistic losses on twins' margins and their sum.

    A margin is the log-odds of the right choice. Whatever favours one choice on both twins cancels in the sum of their
    margins, so that sum rises only if the bridge reads what differs between them.
    """
    rivals = replies[batch.wrong].masked_fill(batch.wrong < 0, -torch.inf)
    margins = replies[batch.right] - rivals.logsumexp(1)
    twins = margins[batch.twins]
    return softplus(-margins).sum() + TWIN_WEIGHT * (softplus(-twins).sum() + softplus(-twins.sum(1)).sum())
