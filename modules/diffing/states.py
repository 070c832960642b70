"""How two models' states differ on the same tokens, and which tokens the difference stands for."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules.probing import ProbeSet
from modules.backbone.subject import Subject
from modules.diffing.pair import ModelPair
from modules.probing import read_states

PROMOTED_TOKENS = 12


@dataclass(frozen=True)
class StateDifference:
    """Both models' states at the same tokens, each [layers, tokens, hidden]."""

    tuned: Tensor
    base: Tensor

    @classmethod
    def read(cls, pair: ModelPair, prefixes: Sequence[Sequence[int]]) -> "StateDifference":
        """Read every layer at the last token of each prefix."""
        data = ProbeSet(prefixes)
        tuned = read_states(pair.tuned, data, batch_size=pair.tuned.batch_size, keep_on="host")
        with pair.base() as base:
            return cls(tuned, read_states(base, data, batch_size=base.batch_size, keep_on="host"))

    @property
    def mean(self) -> Tensor:
        """The tuned model's mean state less the base's, [layers, hidden]."""
        return (self.tuned - self.base).mean(1)

    def results(self, prefix: str) -> dict[str, float]:
        """Return each layer's `drift`, which is the mean of ‖h - h₀‖ / ‖h₀‖, and its `cka`."""
        drifts = ((self.tuned - self.base).norm(dim=2) / self.base.norm(dim=2)).mean(1)
        results = {}
        for layer, (tuned, base) in enumerate(zip(self.tuned, self.base, strict=True)):
            results[f"{prefix}/layer_{layer}/drift"] = drifts[layer].item()
            results[f"{prefix}/layer_{layer}/cka"] = linear_cka(tuned, base)
        return results


def linear_cka(first: Tensor, second: Tensor) -> float:
    """Return ‖XᵀY‖² / (‖XᵀX‖ ‖YᵀY‖) of two centred sets of states, [tokens, hidden] (Kornblith et al.).

    It is 1 if one is the other rotated, scaled or shifted. So it misses the shift that `StateDifference.mean` shows.
    """
    centred = [(states - states.mean(0)).double() for states in (first, second)]
    first_gram, second_gram = (states @ states.T for states in centred)
    return float((first_gram * second_gram).sum() / (first_gram.norm() * second_gram.norm()))


@torch.no_grad()
def promoted_tokens(subject: Subject, directions: Tensor) -> list[list[str]]:
    """Return the tokens that each direction, [directions, hidden], raises most through the final norm and the head.

    This is the logit lens. The head's bias and the norm's are taken out, and a direction of length 0 has no tokens.
    """
    scale = directions.norm(dim=1, keepdim=True).clamp(min=torch.finfo(directions.dtype).tiny)
    states = torch.cat([directions / scale, torch.zeros_like(directions[:1])]) * directions.shape[1] ** 0.5
    rows, [slots] = subject.packer.pack([[0] * len(states)])
    placed_slots = subject.place(torch.from_numpy(slots))
    with subject.backbone.taps.replace(subject.source.depth - 1, placed_slots, subject.place(states)):
        logits = subject.backbone.logits(subject.place(rows), placed_slots)
    gains = (logits[:-1] - logits[-1])[:, : len(subject.chat.tokenizer)]
    best = gains.topk(min(PROMOTED_TOKENS, gains.shape[1])).indices.tolist()
    return [
        [subject.chat.decode([token]) for token in tokens] if direction.any() else []
        for direction, tokens in zip(directions, best, strict=True)
    ]
