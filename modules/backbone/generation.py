"""Decoding of many prompts at once, on one KV cache that holds each shared prefix once."""

import random
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from transformers import DynamicCache

from datamodules.batching import Rows
from modules.backbone.backbone import Backbone
from modules.backbone.head import log_softmax
from modules.backbone.masks import tree_mask
from modules.ranks import on_any_rank


@torch.no_grad()
def generate(
    backbone: Backbone,
    rows: Rows,
    tips: Tensor,
    limits: Sequence[int],
    stop_ids: Collection[int],
    on_prompt: AbstractContextManager[Any] | None = None,
    choose: Callable[[Tensor, Tensor], Tensor] = lambda logits, _: logits.argmax(-1),
) -> list[list[int]]:
    """Continue from each slot in `tips`, by default with the likeliest token. The model's own generation settings play no part.

    Args:
        backbone: The model.
        rows: The prompts, packed `to_continue`.
        tips: [prompts], the slot of each prompt's last token.
        limits: The most tokens to add to each prompt.
        stop_ids: Tokens that end a reply. The one that did is returned with it.
        on_prompt: A context, such as a tap, that holds while the prompts run, and not for the new tokens.
        choose: Picks the open replies' next tokens, given their logits and their prompts' numbers.
    """
    tree = rows.layout == "tree"
    # A model's own cache would forget by column what a sliding window must forget by position; a plain one keeps all.
    with on_prompt or nullcontext():
        logits, cache = backbone.extend(backbone.inputs(rows), tips, DynamicCache() if tree else None)

    height, width = rows.input_ids.shape
    prompt, row = torch.arange(len(tips), device=tips.device), tips // width
    position, key_positions = rows.position_ids.flatten()[tips], rows.position_ids
    sees = rows.visibility().flatten(0, 1)[tips]  # [open replies, keys]
    replies: list[list[int]] = [[] for _ in limits]
    open_replies = set(range(len(limits)))
    while True:
        if open_replies:
            token = choose(logits, prompt)
        for n, new in zip(prompt.tolist(), token.tolist(), strict=True):
            if n in open_replies:
                replies[n].append(new)
                if new in stop_ids or len(replies[n]) == limits[n]:
                    open_replies.remove(n)
        if not (on_any_rank(bool(open_replies), token.device) if backbone.sharded else open_replies):
            return replies
        if open_replies:  # otherwise this rank treads water, since the others need its shards of the weights
            going = [n in open_replies for n in prompt.tolist()]
            prompt, row, position, sees, token = (each[going] for each in (prompt, row, position + 1, sees, token))

        # Each open reply takes a new column in its row, where it sees its own past and itself.
        column = one_hot(row, height).cumsum(0).gather(1, row[:, None])[:, 0] - 1
        sees = torch.cat([sees, one_hot(column).bool()], dim=1)
        width = sees.shape[1] - key_positions.shape[1]
        input_ids, positions = token.new_zeros(2, height, width)
        visible = sees.new_ones(height, width, sees.shape[1])
        input_ids[row, column], positions[row, column], visible[row, column] = token, position, sees
        key_positions = torch.cat([key_positions, positions], dim=1)

        model = backbone.model
        mask = tree_mask(model.config, visible, positions, key_positions, model.dtype) if tree else visible[:, 0].long()
        inputs = {"input_ids": input_ids, "position_ids": positions, "attention_mask": mask}
        logits, cache = backbone.extend(inputs, row * width + column, cache)


class Sampler:
    """A `choose` that draws from the whole distribution, by inverting it at uniform numbers.

    Each reply has a seed of its own, so it depends neither on its batch nor on its rank.
    """

    def __init__(self, seeds: Sequence[str], limit: int, temperature: float, device: torch.device) -> None:
        draws = [[rng.random() for _ in range(limit)] for rng in map(random.Random, seeds)]
        self.draws, self.temperature, self.step = torch.tensor(draws, device=device), temperature, 0
        self.entropies = torch.zeros_like(self.draws)  # [prompts, limit], of each distribution drawn from

    def __call__(self, logits: Tensor, prompts: Tensor) -> Tensor:
        log_probs = log_softmax(logits, self.temperature)
        probs = log_probs.exp()
        mass = probs.cumsum(-1)
        self.entropies[prompts, self.step] = -(probs * log_probs).nansum(-1).float()
        aims = self.draws[prompts, self.step, None] * mass[:, -1:]
        self.step += 1
        return torch.searchsorted(mass, aims)[:, 0].clamp(max=mass.shape[1] - 1)
