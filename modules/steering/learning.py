"""CAA's and ITI's directions, from pairs of a wanted and an unwanted text."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from datamodules.errors import InputError, setting
from datamodules.probing import ProbeSet
from modules.backbone.subject import Subject
from modules.probing import fit_probes
from modules.steering.vector import Steering


@dataclass
class Contrast:
    """A model's activations at the last token of contrasting texts, in which wanted and unwanted ones alternate."""

    subject: Subject
    states: Tensor  # [layers, texts, hidden]
    heads: dict[int, Tensor]  # by layer, [heads, texts, dim]
    groups: Sequence[object]  # of each text

    @classmethod
    @torch.no_grad()
    def read(cls, subject: Subject, texts: Sequence[list[int]], groups: Sequence[object]) -> "Contrast":
        states = []
        heads = defaultdict(list)
        layers = range(subject.source.depth)
        for batch_texts in subject.in_batches(texts):
            rows, slots = subject.packer.pack(batch_texts)
            taps = subject.backbone.taps
            with taps.read(layers) as residual, taps.read_heads() as outputs:
                subject.backbone.states(subject.place(rows), layers[-1])
            tips = [path[-1] for path in slots]
            states.append(torch.stack([residual[layer].flatten(0, 1)[tips].float().cpu() for layer in layers]))
            for layer, head_outputs in outputs.items():
                heads[layer].append(head_outputs.flatten(0, 1)[tips].float().cpu())
        return cls(
            subject,
            torch.cat(states, 1),
            {head_layer: torch.cat(batches).transpose(0, 1) for head_layer, batches in heads.items()},
            groups,
        )

    def caa(self, layer: int) -> Steering:
        return mean_difference(self.subject, self.states[layer], layer)

    def iti(self, count: int) -> Steering:
        """Return ITI's vector: the `count` heads with the best held-out probes, each moved along its probe by its
        spread.
        """
        order, steps = self._head_probes
        if not 1 <= count <= len(order):
            raise InputError(f"The model has {len(order)} heads, so {setting('heads')} must lie from 1 to that.")
        kept = torch.zeros_like(steps).index_copy_(0, order[:count], steps[order[:count]])
        shifts = dict(zip(self.heads, kept.view(len(self.heads), -1), strict=True))
        source = self.subject.source
        return Steering(
            {layer: shift for layer, shift in shifts.items() if shift.any()}, source.name, source.base, "heads"
        )

    @cached_property
    def _head_probes(self) -> tuple[Tensor, Tensor]:
        """All heads from the best down, and each one's step, [heads, dim]."""
        outputs = torch.cat(list(self.heads.values()))
        wanted = torch.arange(len(self.groups)) % 2 == 0
        held_out = torch.from_numpy(ProbeSet(range(len(wanted)), groups=self.groups).splits()[0])
        probe = fit_probes(outputs[:, ~held_out], {"wanted": wanted[~held_out].tolist()}).labels["wanted"]
        hits = (probe.logits(outputs[:, held_out]).argmax(2) == wanted[held_out]).sum(1)
        directions = torch.nn.functional.normalize(probe.weights[:, 0], dim=1)
        spreads = (outputs @ directions[..., None]).std(1)
        return hits.argsort(descending=True, stable=True), spreads * directions


def mean_difference(subject: Subject, states: Tensor, layer: int) -> Steering:
    """Return CAA's vector from states, [texts, hidden], in which wanted and unwanted texts alternate."""
    return Steering({layer: (states[::2] - states[1::2]).mean(0).cpu()}, subject.source.name, subject.source.base)
