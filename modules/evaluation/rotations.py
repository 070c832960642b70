"""Scoring options by likelihood, so that a liking for one letter cannot decide the answer."""

import torch
from torch import Tensor


def average_rotations(log_probs: Tensor) -> Tensor:
    """Return each option's log-probability among the options, [..., options], from its mean over the rotations.

    In a full set of rotations each option has each letter once. So whatever a model adds to a letter's logit, it adds
    to all options alike. With one rotation this is the published protocol.

    Args:
        log_probs: [..., rotations, options], of the letter that each option has there. Logits serve as well.
    """
    return log_probs.mean(-2).log_softmax(-1)


def log_prob_of_first(margins: Tensor) -> Tensor:
    """Return that of the first of two options, [...], given its logit less the other's, [..., rotations]."""
    return average_rotations(torch.stack([margins, torch.zeros_like(margins)], -1))[..., 0]
