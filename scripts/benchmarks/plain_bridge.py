"""CoSToM written the plain way, as the reference for the tests and the benchmark.

It holds two models, gives each question a row of its own, runs the whole encoder and computes all logits. It uses
none of the backbone, the taps or the packing.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from datamodules.batching import Exchange

IGNORED = -100  # the label that `cross_entropy` skips


class PlainBridge(nn.Module):
    """An encoder with an adapter, whose states replace those of the placeholders in a frozen decoder."""

    def __init__(self, base: str, adapter: str, read_layer: int, write_layer: int, placeholder_id: int) -> None:
        super().__init__()
        encoder = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        self.decoder = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        self.encoder = PeftModel.from_pretrained(encoder, adapter, is_trainable=True)
        self.decoder.requires_grad_(False)
        self.read_layer = read_layer
        self.write_layer = write_layer
        self.placeholder_id = placeholder_id

    def loss(self, exchanges: Sequence[Exchange]) -> Tensor:
        """Return the summed cross-entropy of the replies."""
        replies = [(IGNORED,) * exchange.reply_start + exchange.ids[exchange.reply_start :] for exchange in exchanges]
        labels = _pad(replies, IGNORED)
        logits = self.logits(exchanges, [exchange.ids for exchange in exchanges])
        return cross_entropy(logits.flatten(0, 1), labels.roll(-1, dims=1).flatten(), reduction="sum")

    def logits(self, exchanges: Sequence[Exchange], sequences: Sequence[Sequence[int]]) -> Tensor:
        """Return the decoder's logits on `sequences`, each with the encoder's states for its exchange's context.

        Rows are padded on the right, where no real token of a causal model sees the padding.
        """
        encoder = self.encoder.get_base_model()
        contexts = _pad([exchange.ids[: exchange.context.stop] for exchange in exchanges])
        outputs: list[Tensor] = []
        with _on_output(encoder, self.read_layer, outputs.append):
            encoder.base_model(contexts, use_cache=False)
        encoder_states = outputs[0]

        ids = _pad(sequences)
        for row, exchange in enumerate(exchanges):
            ids[row, exchange.context] = self.placeholder_id

        def patch(hidden: Tensor) -> Tensor:
            hidden = hidden.clone()
            for row, exchange in enumerate(exchanges):
                hidden[row, exchange.context] = encoder_states[row, exchange.context]
            return hidden

        with _on_output(self.decoder, self.write_layer, patch):
            return self.decoder(ids, use_cache=False).logits


def _pad(sequences: Sequence[Sequence[int]], value: int = 0) -> Tensor:
    return pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True, padding_value=value)


def _on_output(model: nn.Module, layer: int, change: Callable[[Tensor], Tensor | None]) -> AbstractContextManager:
    """Call `change` on a block's output while the context lasts. Unless it returns None, its result is used instead."""

    def hook(block: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return change(output)
        changed = change(output[0])
        return output if changed is None else (changed, *output[1:])

    blocks = getattr(model.base_model, "layers", None) or model.base_model.h
    return blocks[layer].register_forward_hook(hook)
