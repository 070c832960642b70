"""Which models can take a prefix tree, and the attention mask and inputs with which a model runs packed rows."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from datamodules.batching import Rows

# Tokens of these mix only through attention, which takes order only from position ids. The tests compare each with the
# flat layout. Any other architecture goes flat: a recurrent or convolutional layer would ignore the mask, silently.
TREE_ARCHITECTURES = frozenset({"gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"})
TILED_SDPA = "glassfit_tiled"  # the names under which `kernels.attention` registers its functions
BLOCK_SPARSE = "glassfit_block_sparse"
_ATTENTION_WITH_DENSE_MASKS = frozenset({"eager", "sdpa", TILED_SDPA, BLOCK_SPARSE})


def takes_trees(model: PreTrainedModel) -> bool:
    """Return whether a loaded model can run rows in the tree layout. FlashAttention cannot, as it takes no mask."""
    config = model.config
    return config.model_type in TREE_ARCHITECTURES and config._attn_implementation in _ATTENTION_WITH_DENSE_MASKS


def model_inputs(model: PreTrainedModel, rows: Rows) -> dict[str, Any]:
    """Return the keyword arguments with which a Hugging Face model runs packed rows."""
    if rows.layout == "flat" and not rows.padded_left:
        return {"input_ids": rows.input_ids}  # no token sees what follows it, so trailing padding needs no mask
    positions = rows.position_ids
    if rows.layout == "flat":
        mask: Any = (rows.subtree_ends > 0).long()
    else:
        mask = tree_mask(model.config, rows.visibility(), positions, positions, model.dtype)
    return {"input_ids": rows.input_ids, "position_ids": positions, "attention_mask": mask}


def tree_mask(
    config: PreTrainedConfig, visible: Tensor, query_positions: Tensor, key_positions: Tensor, dtype: torch.dtype
) -> Tensor | dict[str, Tensor]:
    """Turn `visible`, [rows, query, key], into the model's additive mask, or its mask for each type of layer.

    A sliding window is measured in positions, [rows, query] and [rows, key], not in columns of the row.
    """
    if config.model_type not in TREE_ARCHITECTURES:
        raise ValueError(f"{config.model_type} cannot take a prefix tree; pack its rows in the flat layout.")

    def additive_mask(sliding_window: int | None) -> Tensor:
        attended = visible
        if sliding_window is not None:
            attended = visible & (key_positions[:, None, :] > query_positions[:, :, None] - sliding_window)
        return torch.zeros_like(attended, dtype=dtype).masked_fill_(~attended, torch.finfo(dtype).min)[:, None]

    if config.model_type == "mistral":
        return additive_mask(config.sliding_window)
    if config.model_type in {"gpt2", "gpt_neox", "llama"}:
        return additive_mask(None)
    return {
        layer_type: additive_mask(config.sliding_window if layer_type == "sliding_attention" else None)
        for layer_type in set(config.layer_types)
    }
