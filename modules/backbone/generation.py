"""Decoding of many prompts at once, on one KV cache that holds each shared prefix once."""

import random
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from transformers import Cache, DynamicCache

from datamodules.batching import Rows
from modules.backbone.backbone import Backbone
from modules.backbone.head import log_softmax
from modules.backbone.masks import tree_mask
from modules.ranks import on_any_rank


@dataclass(frozen=True)
class Branches:
    """Texts that are open to be continued, on one KV cache. Their rows are those that the prompts were packed in."""

    backbone: Backbone
    cache: Cache
    tree: bool
    row: Tensor  # [branches]
    position: Tensor  # [branches], of each one's last token
    sees: Tensor  # [branches, keys]
    key_positions: Tensor  # [rows, keys]

    @classmethod
    def open(cls, backbone: Backbone, rows: Rows, tips: Tensor) -> tuple[Tensor, "Branches"]:
        """Run the prompts, packed `to_continue`. Also returns the logits at `tips`, the slots of their last tokens."""
        tree = rows.layout == "tree"
        # A model's own cache would forget by column what a sliding window must forget by position; this keeps all.
        logits, cache = backbone.extend(backbone.inputs(rows), tips, DynamicCache() if tree else None)
        row, sees = tips // rows.input_ids.shape[1], rows.visibility().flatten(0, 1)[tips]
        return logits, cls(backbone, cache, tree, row, rows.position_ids.flatten()[tips], sees, rows.position_ids)

    def step(self, tokens: Tensor) -> tuple[Tensor, "Branches"]:
        """Add a token to each. It takes a new column in its row, where it sees its own past and itself."""
        row, position, (height, before) = self.row, self.position + 1, self.key_positions.shape
        column = one_hot(row, height).cumsum(0).gather(1, row[:, None])[:, 0] - 1
        sees = torch.cat([self.sees, one_hot(column).bool()], dim=1)
        width = sees.shape[1] - before
        input_ids, positions = tokens.new_zeros(2, height, width)
        visible = sees.new_ones(height, width, sees.shape[1])
        input_ids[row, column], positions[row, column], visible[row, column] = tokens, position, sees
        keys, model = torch.cat([self.key_positions, positions], dim=1), self.backbone.model
        mask = tree_mask(model.config, visible, positions, keys, model.dtype) if self.tree else visible[:, 0].long()
        inputs = {"input_ids": input_ids, "position_ids": positions, "attention_mask": mask}
        logits, cache = self.backbone.extend(inputs, row * width + column, self.cache)
        return logits, replace(self, cache=cache, position=position, sees=sees, key_positions=keys)

    def only(self, kept: list[bool]) -> "Branches":
        return replace(self, row=self.row[kept], position=self.position[kept], sees=self.sees[kept])

    def fork(self) -> "Branches":
        """A step changes the cache, so each of several steps from here needs a fork."""
        return replace(self, cache=deepcopy(self.cache))


@torch.no_grad()
def generate(
    backbone: Backbone,
    rows: Rows,
    tips: Tensor,
    limits: Sequence[int],
    stop_ids: Collection[int],
    on_prompt: AbstractContextManager[Any] | None = None,
    on_reply: AbstractContextManager[Any] | None = None,
    choose: Callable[[Tensor, Tensor], Tensor] = lambda logits, _: logits.argmax(-1),
) -> list[list[int]]:
    """Continue from each slot in `tips`, by default greedily. The model's own generation settings play no part.

    Args:
        backbone: The model.
        rows: The prompts, packed `to_continue`.
        tips: [prompts], the slot of each prompt's last token.
        limits: The most tokens to add to each prompt.
        stop_ids: Tokens that end a reply. The one that did is returned with it.
        on_prompt: A context, such as a tap, that holds while the prompts run.
        on_reply: One that holds while the new tokens do.
        choose: Picks the open replies' next tokens, given their logits and their prompts' numbers.
    """
    with on_prompt or nullcontext():
        logits, branches = Branches.open(backbone, rows, tips)
    prompt, open_replies = torch.arange(len(tips), device=tips.device), set(range(len(limits)))
    replies: list[list[int]] = [[] for _ in limits]
    with on_reply or nullcontext():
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
            if open_replies:
                going = [n in open_replies for n in prompt.tolist()]
                prompt, token, branches = prompt[going], token[going], branches.only(going)
            else:  # this rank treads water, since the others need its shards of the weights
                branches = replace(branches, position=branches.position - 1)
            logits, branches = branches.step(token)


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
