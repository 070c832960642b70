"""Many steerings of the same questions. Only the last token runs again, and only from the steered layer up."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules import InputError
from datamodules.errors import setting
from modules.backbone import Branches
from modules.backbone.subject import Subject
from modules.steering.vector import Steering


@dataclass(frozen=True)
class Fork:
    """A prompt, and the token that begins each of two answers."""

    ids: list[int]
    tokens: tuple[int, int]


@torch.no_grad()
def sweep(subject: Subject, forks: Sequence[Fork], steerings: Sequence[Steering]) -> Tensor:
    """[1 + steerings, forks]: the first answer's logit less the second's. The first row is unsteered."""
    margins = []
    for some in subject.in_batches(forks):
        rows, slots = subject.packer.pack([x.ids[:-1] for x in some], to_continue=True)
        taps = subject.backbone.taps
        tips, last = subject.place(
            [torch.tensor([path[-1] for path in slots]), torch.tensor([x.ids[-1] for x in some])]
        )
        _, branches = Branches.open(subject.backbone, subject.place(rows), tips)
        answers = subject.place(torch.tensor([each.tokens for each in some]))
        with subject.backbone.comparing(answers):
            with taps.read(range(subject.source.depth)) as states:
                logits = [branches.fork().step(last)[0].gather(1, answers)]
            for each in steerings:
                with ExitStack() as stack:
                    if (below := min(each.shifts, default=0) - (each.site == "heads")) >= 0:
                        stack.enter_context(taps.skip_to(below, states[below]))
                    stack.enter_context(each.on(taps))
                    logits.append(branches.fork().step(last)[0].gather(1, answers))
        margins.append(-torch.stack(logits).float().diff()[..., 0].cpu())
    if not (found := torch.cat(margins, 1)).isfinite().all():
        raise InputError(
            f"An answer's logit is not finite. Lower the strengths, or pass {setting('model.dtype', 'float32')}."
        )
    return found
