"""DPO's arithmetic (Rafailov et al., arXiv 2305.18290): from log-probabilities to implicit rewards, and to a loss."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.nn.functional import logsigmoid

from datamodules.errors import InputError, setting
from modules.loss import Loss
from modules.reward.module import wins

LossType = Literal["sigmoid", "sigmoid_norm", "ipo"]


@dataclass(frozen=True)
class PairScores:
    """What the policy and the reference make of pairs. Each tensor is [pairs, 2], for chosen and rejected."""

    log_probs: Tensor  # summed over a reply's tokens
    reference_log_probs: Tensor
    lengths: Tensor  # in tokens


@dataclass(frozen=True)
class Objective:
    """DPO's losses, with their settings. `DPO` describes the fields."""

    beta: float
    loss_type: LossType
    label_smoothing: float

    def __post_init__(self) -> None:
        if not 0 < self.beta < float("inf"):
            raise InputError(f"{setting('model.beta')} must be above 0, not {self.beta}.")
        if not 0 <= self.label_smoothing < 0.5:
            raise InputError(f"{setting('model.label_smoothing')} is a share of wrong labels, from 0 to under 0.5.")
        if self.label_smoothing and self.loss_type == "ipo":
            raise InputError(f"IPO's loss has no labels to smooth. Leave out {setting('model.label_smoothing')}.")

    def rewards(self, scores: PairScores) -> Tensor:
        """Return the implicit rewards, [pairs, 2]: beta (log policy - log reference), by reply or by token."""
        rewards = self.beta * (scores.log_probs - scores.reference_log_probs)
        return rewards if self.loss_type == "sigmoid" else rewards / scores.lengths

    def loss(self, scores: PairScores) -> Loss:
        """Return the loss of the margins m, the chosen reply's reward less the rejected one's.

        With smoothing e it is -(1 - e) log sigmoid(m) - e log sigmoid(-m). IPO's is ((m - 1/2) / beta)².
        """
        chosen, rejected = self.rewards(scores).unbind(1)
        margins = chosen - rejected
        if self.loss_type == "ipo":
            losses = ((margins - 0.5) / self.beta) ** 2
        else:
            losses = -(1 - self.label_smoothing) * logsigmoid(margins) - self.label_smoothing * logsigmoid(-margins)
        chosen_total, rejected_total = scores.log_probs.detach().sum(0)
        metrics = {"accuracy": wins(margins).sum(), "margin": margins.detach().sum()}
        metrics |= {"chosen/log_prob": chosen_total, "rejected/log_prob": rejected_total}
        return Loss(losses.sum(), len(losses), metrics)
