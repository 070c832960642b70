"""The clipped surrogate loss, which PPO and GRPO share."""

import torch
from torch import Tensor


def clipped_loss(ratios: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Return each token's max(-A q, -A clip(q)), for its probability ratio q, and whether the clipped term won."""
    plain = -advantages * ratios
    clipped = -advantages * ratios.clamp(1 - clip, 1 + clip)
    return torch.maximum(plain, clipped), clipped > plain
