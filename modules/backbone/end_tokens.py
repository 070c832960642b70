"""Training the embedding rows of an end token that pretraining never used.

All unused tokens get the same gradient in pretraining, so their rows in the output layer end up nearly equal. No
adapter in the blocks can then favour one of them over the others, and a reply never ends.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from modules.backbone.names import module_name
from modules.ranks import gather_weight

# In units of a typical row's distance from the mean row. Unused rows of Pythia-70m, DistilGPT2 and SmolLM2-135M have a
# neighbour within 0.07. The end token of SmolLM2-135M-Instruct, which only post-training used, has none within 0.19.
SAME_ROW_DISTANCE = 0.1
_ROWS_AT_ONCE = 4096


def untrained_rows(model: PreTrainedModel, tokens: Collection[int]) -> dict[str, list[int]] | None:
    """PEFT's `trainable_token_indices` for those of `tokens` that the output layer cannot single out."""
    if not tokens:
        return None
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows = gather_weight(head.weight) if hasattr(head.weight, "ds_id") else head.weight.detach()
    mean_row = sum(chunk.float().sum(0) for chunk in rows.split(_ROWS_AT_ONCE)) / len(rows)
    from_mean = _distances(rows, mean_row)
    limit = SAME_ROW_DISTANCE * from_mean.median()
    untrained = []
    for token in sorted(tokens):
        has_twin = (_distances(rows, rows[token]) < limit).sum() > 1
        # `resize_token_embeddings` starts a new row at the mean. In a new model, the padding's zeros lie there too.
        is_new = from_mean[token] < limit and token != embedding.padding_idx
        if has_twin or is_new:
            untrained.append(token)
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {module_name(model, layer).rpartition(".")[2]: untrained for layer in layers} if untrained else None


def _distances(rows: Tensor, point: Any) -> Tensor:
    return torch.cat([(chunk.float() - point).norm(dim=1) for chunk in rows.split(_ROWS_AT_ONCE)])


def reading_sharded_rows() -> AbstractContextManager[Any]:
    """While PEFT sets up trainable tokens. Its own way to read a weight that ZeRO-3 has sharded assumes CUDA."""
    return patch.object(
        TrainableTokensLayer, "_collect_token_weights", lambda layer, weight, rows, width: gather_weight(weight)[rows]
    )


class LeanTokens(TrainableTokensLayer):
    """Calls the base layer and overwrites the trained tokens' part of its output.

    PEFT copies the whole matrix in every pass, and takes a gradient of the same size. It also rounds the trained rows
    and all logits to the model's precision.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = [name for name in self.active_adapters if name in self.trainable_tokens_delta]
        if args or kwargs or self.merged or self.disable_adapters or len(names) != 1:
            return super().forward(x, *args, **kwargs)
        base: Any = self.base_layer
        output = base(x)
        rows = self.trainable_tokens_delta[names[0]].to(output.device)
        tokens = torch.tensor(self.token_indices[names[0]], device=output.device)
        if isinstance(base, nn.Embedding):
            is_trained, index = (x.to(tokens.device)[..., None] == tokens).max(-1)
            embedded, scale = rows[index].to(output.dtype), self._get_embed_scale()
            embedded = embedded if scale is None else embedded * scale.to(embedded)
            return torch.where(is_trained[..., None], embedded, output)
        with torch.autocast(output.device.type, enabled=False):
            logits = x.to(output) @ rows.to(output).T
        logits = logits if base.bias is None else logits + base.bias[tokens]
        return output.index_copy(-1, tokens, logits)
