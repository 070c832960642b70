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
    """Return the first answer's logit less the second's, [1 + steerings, forks]. The first row is unsteered."""
    margins = []
    for batch_forks in subject.in_batches(forks):
        rows, slots = subject.packer.pack([fork.ids[:-1] for fork in batch_forks], to_continue=True)
        taps = subject.backbone.taps
        tips, last = subject.place(
            [torch.tensor([path[-1] for path in slots]), torch.tensor([fork.ids[-1] for fork in batch_forks])]
        )
        _, branches = Branches.open(subject.backbone, subject.place(rows), tips)
        answers = subject.place(torch.tensor([fork.tokens for fork in batch_forks]))
        with subject.backbone.comparing(answers):
            with taps.read(range(subject.source.depth)) as states:
                logits = [branches.fork().step(last)[0].gather(1, answers)]
            for steering in steerings:
                with ExitStack() as stack:
                    if (below := min(steering.shifts, default=0) - (steering.site == "heads")) >= 0:
                        stack.enter_context(taps.skip_to(below, states[below]))
                    stack.enter_context(steering.on(taps))
                    logits.append(branches.fork().step(last)[0].gather(1, answers))
        margins.append(-torch.stack(logits).float().diff()[..., 0].cpu())
    if not (all_margins := torch.cat(margins, 1)).isfinite().all():
        raise InputError(
            f"An answer's logit is not finite. Lower the strengths, or pass {setting('model.dtype', 'float32')}."
        )
    return all_margins
