"""Which architectures can take a prefix tree, and the attention mask that each then needs."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

# Tokens of these mix only through attention, which takes order only from position ids. The tests compare each with the
# flat layout. Any other architecture goes flat: a recurrent or convolutional layer would ignore the mask, silently.
TREE_ARCHITECTURES = frozenset({"gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"})


def tree_mask(
    config: PreTrainedConfig, visible: Tensor, query_positions: Tensor, key_positions: Tensor, dtype: torch.dtype
) -> Tensor | dict[str, Tensor]:
    """Turn `visible`, [rows, query, key], into the model's additive mask, or its mask for each type of layer.

    A sliding window is measured in positions, [rows, query] and [rows, key], not in columns of the row.
    """
    if config.model_type not in TREE_ARCHITECTURES:
        raise ValueError(f"{config.model_type} cannot take a prefix tree; pack its rows in the flat layout.")

    def additive(window: int | None) -> Tensor:
        seen = visible
        if window is not None:
            seen = visible & (key_positions[:, None, :] > query_positions[:, :, None] - window)
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)[:, None]

    if config.model_type == "mistral":
        return additive(config.sliding_window)
    if config.model_type in {"gpt2", "gpt_neox", "llama"}:
        return additive(None)
    kinds = set(config.layer_types)
    return {kind: additive(config.sliding_window if kind == "sliding_attention" else None) for kind in kinds}
