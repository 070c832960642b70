"""Finding end tokens that pretraining never used, so that their embedding rows can be trained.

All unused tokens get the same gradient in pretraining, so their rows in the output layer end up nearly equal. No
adapter in the blocks can then favour one of them over the others, and a reply never ends.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from modules.backbone.names import module_name
from modules.ranks import gather_weight, is_sharded

# In units of a typical row's distance from the mean row. Unused rows of Pythia-70m, DistilGPT2 and SmolLM2-135M have a
# neighbour within 0.07. The end token of SmolLM2-135M-Instruct, which only post-training used, has none within 0.19.
SAME_ROW_DISTANCE = 0.1
_ROWS_PER_CHUNK = 4096


def untrained_rows(model: PreTrainedModel, tokens: Collection[int]) -> dict[str, list[int]] | None:
    """Return PEFT's `trainable_token_indices` for those of `tokens` that the output layer cannot single out."""
    if not tokens:
        return None
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    rows = gather_weight(head.weight) if is_sharded(head.weight) else head.weight.detach()
    mean_row = sum(chunk.float().sum(0) for chunk in rows.split(_ROWS_PER_CHUNK)) / len(rows)
    distances_from_mean = _distances(rows, mean_row)
    threshold = SAME_ROW_DISTANCE * distances_from_mean.median()
    untrained = []
    for token in sorted(tokens):
        has_near_duplicate = (_distances(rows, rows[token]) < threshold).sum() > 1
        # `resize_token_embeddings` starts a new row at the mean. In a new model, the padding's zeros lie there too.
        is_new = distances_from_mean[token] < threshold and token != embedding.padding_idx
        if has_near_duplicate or is_new:
            untrained.append(token)
    if not untrained:
        return None
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {module_name(model, layer).rpartition(".")[2]: untrained for layer in layers}


def _distances(rows: Tensor, point: Any) -> Tensor:
    """Return each row's Euclidean distance from `point`, without a float32 copy of the whole matrix."""
    return torch.cat([(chunk.float() - point).norm(dim=1) for chunk in rows.split(_ROWS_PER_CHUNK)])
