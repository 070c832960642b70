"""CoSToM written the plain way, as the reference for the tests and the benchmark.

Two models, one question a row, the whole encoder, all logits. It uses none of the backbone, the taps or the packing.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from datamodules.batching import Exchange


class PlainBridge(nn.Module):
    def __init__(self, base: str, adapter: str, read_layer: int, write_layer: int, placeholder_id: int) -> None:
        super().__init__()
        encoder, self.decoder = (AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32) for _ in range(2))
        self.encoder = PeftModel.from_pretrained(encoder, adapter, is_trainable=True)
        self.decoder.requires_grad_(False)
        self.read_layer, self.write_layer, self.placeholder_id = read_layer, write_layer, placeholder_id

    def loss(self, exchanges: Sequence[Exchange]) -> Tensor:
        """The summed cross-entropy of the replies."""
        labels = _pad([(-100,) * each.reply_start + each.ids[each.reply_start :] for each in exchanges], -100)
        logits = self.logits(exchanges, [each.ids for each in exchanges])
        return cross_entropy(logits.flatten(0, 1), labels.roll(-1, dims=1).flatten(), reduction="sum")

    def logits(self, exchanges: Sequence[Exchange], sequences: Sequence[Sequence[int]]) -> Tensor:
        """Rows are padded on the right, where no real token of a causal model sees the padding."""
        kept = []
        with _on_output(self.encoder.get_base_model(), self.read_layer, kept.append):
            self.encoder.get_base_model().base_model(
                _pad([each.ids[: each.context.stop] for each in exchanges]), use_cache=False
            )

        ids = _pad(sequences)
        for row, each in enumerate(exchanges):
            ids[row, each.context] = self.placeholder_id

        def patch(hidden: Tensor) -> Tensor:
            hidden = hidden.clone()
            for row, each in enumerate(exchanges):
                hidden[row, each.context] = kept[0][row, each.context]
            return hidden

        with _on_output(self.decoder, self.write_layer, patch):
            return self.decoder(ids, use_cache=False).logits


def _pad(sequences: Sequence[Sequence[int]], value: int = 0) -> Tensor:
    return pad_sequence([torch.tensor(each) for each in sequences], batch_first=True, padding_value=value)


def _on_output(model: nn.Module, layer: int, change) -> AbstractContextManager:
    def hook(block, inputs, output):
        if isinstance(output, Tensor):
            return change(output)
        changed = change(output[0])
        return output if changed is None else (changed, *output[1:])

    blocks = getattr(model.base_model, "layers", None) or model.base_model.h
    return blocks[layer].register_forward_hook(hook)
