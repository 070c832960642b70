"""Decoding of many prompts at once, on one KV cache that holds each shared prefix once."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from datamodules.batching import Rows
from modules.backbone.backbone import Backbone
from modules.backbone.head import log_softmax
from modules.backbone.kernels.roomy_cache import give_room
from modules.backbone.masks import tree_mask
from modules.ranks import on_any_rank


@dataclass(frozen=True)
class Branches:
    """The texts that are being continued on one KV cache. Each stays in the row that its prompt was packed in."""

    backbone: Backbone
    cache: Cache
    is_tree: bool
    row: list[int]  # of each branch. It stays on the host, so that a step's shapes need no read from the device
    position: Tensor  # [branches], of each one's last token
    visible_keys: Tensor  # [branches, keys], whether the branch attends to that column of its row
    key_positions: Tensor  # [rows, keys]

    @classmethod
    def open(cls, backbone: Backbone, rows: Rows, tips: Tensor) -> tuple[Tensor, "Branches"]:
        """Run the prompts, packed `to_continue`, and return the logits at `tips` and a branch for each.

        `tips` are the slots of the prompts' last tokens.
        """
        is_tree = rows.layout == "tree"
        # A model's own cache would forget by column what a sliding window must forget by position; this keeps all.
        logits, cache = backbone.extend(backbone.inputs(rows), tips, DynamicCache() if is_tree else None)
        give_room(cache)
        return logits, cls(
            backbone,
            cache,
            is_tree,
            row=(tips // rows.input_ids.shape[1]).tolist(),
            position=rows.position_ids.flatten()[tips],
            visible_keys=rows.visibility().flatten(0, 1)[tips],
            key_positions=rows.position_ids,
        )

    def step(self, tokens: Tensor) -> tuple[Tensor, "Branches"]:
        """Add one token to each branch, and return the next logits and the longer branches.

        A token takes a new column in its branch's row, where it sees that branch's past and itself.
        """
        columns = _count_earlier(self.row)
        row, column = torch.tensor([self.row, columns], device=tokens.device)
        position = self.position + 1
        row_count = len(self.key_positions)
        new_width = max(columns) + 1
        is_own_column = column[:, None] == torch.arange(new_width, device=tokens.device)
        visible_keys = torch.cat([self.visible_keys, is_own_column], dim=1)

        input_ids = tokens.new_zeros(row_count, new_width)
        input_ids[row, column] = tokens
        position_ids = tokens.new_zeros(row_count, new_width)
        position_ids[row, column] = position
        visible = visible_keys.new_ones(row_count, new_width, visible_keys.shape[1])
        visible[row, column] = visible_keys
        key_positions = torch.cat([self.key_positions, position_ids], dim=1)
        if self.is_tree:
            model = self.backbone.model
            mask = tree_mask(model.config, visible, position_ids, key_positions, model.dtype)
        else:
            mask = visible[:, 0].long()

        inputs = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": mask}
        logits, cache = self.backbone.extend(inputs, row * new_width + column, self.cache)
        longer = replace(self, cache=cache, position=position, visible_keys=visible_keys, key_positions=key_positions)
        return logits, longer

    def select(self, kept: list[int]) -> "Branches":
        """Return the branches at these indices, on the same cache."""
        row = [self.row[branch] for branch in kept]
        return replace(self, row=row, position=self.position[kept], visible_keys=self.visible_keys[kept])

    def fork(self) -> "Branches":
        """Return a copy with a cache of its own. A step changes the cache, so each of several from here needs one."""
        return replace(self, cache=deepcopy(self.cache))


def _count_earlier(rows: list[int]) -> list[int]:
    """Return for each branch how many before it are in the same row."""
    counters: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
    return [next(counters[row]) for row in rows]


Choose = Callable[[Tensor, Tensor], Tensor]  # the next tokens, from the unfinished replies' logits and prompts' indices


def choose_greedily(logits: Tensor, prompts: Tensor) -> Tensor:
    return logits.argmax(-1)


@torch.no_grad()
def generate(
    backbone: Backbone,
    rows: Rows,
    tips: Tensor,
    limits: Sequence[int],
    stop_ids: Collection[int],
    on_prompt: AbstractContextManager[Any] | None = None,
    on_reply: AbstractContextManager[Any] | None = None,
    choose: Choose = choose_greedily,
) -> list[list[int]]:
    """Continue each prompt, by default greedily, and return the new tokens. The model's generation config is ignored.

    Args:
        backbone: The model.
        rows: The prompts, packed `to_continue`.
        tips: [prompts], the slot of each prompt's last token.
        limits: The most tokens to add to each prompt.
        stop_ids: Tokens that end a reply. The one that did is returned with it.
        on_prompt: A context, such as a tap, that holds while the prompts run.
        on_reply: One that holds while the new tokens do.
        choose: Picks the unfinished replies' next tokens, given their logits and their prompts' indices.
    """
    with on_prompt or nullcontext():
        logits, branches = Branches.open(backbone, rows, tips)
    running = list(range(len(limits)))  # the prompts of the branches that are left
    prompts = torch.arange(len(tips), device=tips.device)  # the same, on the device
    unfinished = set(running)
    replies: list[list[int]] = [[] for _ in limits]
    with on_reply or nullcontext():
        while True:
            if unfinished:
                tokens = choose(logits, prompts)
                for prompt, token in zip(running, tokens.tolist(), strict=True):  # a step's one read from the device
                    replies[prompt].append(token)
                    if token in stop_ids or len(replies[prompt]) == limits[prompt]:
                        unfinished.remove(prompt)
            must_go_on = on_any_rank(bool(unfinished), tokens.device) if backbone.sharded else bool(unfinished)
            if not must_go_on:
                return replies
            if not unfinished:  # this rank repeats its last step, since the others need its shards of the weights
                branches = replace(branches, position=branches.position - 1)
            elif len(unfinished) < len(running):
                kept = [branch for branch, prompt in enumerate(running) if prompt in unfinished]
                running = [running[branch] for branch in kept]
                prompts = prompts[kept]
                tokens = tokens[kept]
                branches = branches.select(kept)
            logits, branches = branches.step(tokens)


class Sampler:
    """A `choose` for `generate` that samples from the whole distribution, by inverse transform sampling.

    Each reply has a seed of its own, so it depends neither on its batch nor on its rank.

    Args:
        seeds: One for each prompt.
        limit: The most tokens in any reply.
        temperature: Divides the logits.
        device: Where the logits will be.
    """

    def __init__(self, seeds: Sequence[str], limit: int, temperature: float, device: torch.device) -> None:
        self.uniforms = torch.tensor([_draw_uniforms(seed, limit) for seed in seeds], device=device)
        self.entropies = torch.zeros_like(self.uniforms)  # [prompts, limit], of each distribution sampled from
        self.temperature = temperature
        self.step = 0

    def __call__(self, logits: Tensor, prompts: Tensor) -> Tensor:
        log_probs = log_softmax(logits, self.temperature)
        probs = log_probs.exp()
        # The rest is in place: on a CPU, fresh memory of this size costs more than the arithmetic.
        self.entropies[prompts, self.step] = -log_probs.mul_(probs).nansum(-1).float()
        cumulative = probs.cumsum_(-1)
        thresholds = self.uniforms[prompts, self.step, None] * cumulative[:, -1:]
        self.step += 1
        return torch.searchsorted(cumulative, thresholds)[:, 0].clamp(max=cumulative.shape[1] - 1)


def _draw_uniforms(seed: str, count: int) -> list[float]:
    generator = random.Random(seed)
    return [generator.random() for _ in range(count)]
