"""CoSToM's training step against the plain two-model one."""

import random
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import public_file
from benchmarks.flops import Work, describe_rate
from benchmarks.plain_bridge import PlainBridge
from datamodules.batching import Exchange
from datamodules.tom import ToMDataModule
from datamodules.tom.batches import encode_scenes
from datamodules.tom.scene import by_conversation
from modules.costom import CoSToM


def costom(
    path: str | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    read_layer: int | None = None,
    conversations: int = 2,
    seed: int = 0,
) -> dict[str, float]:
    """Train on NegotiationToM in float32: the same questions and optimiser steps, with glassfit and the plain way.

    Args:
        path: NegotiationToM.zip. By default the one under GLASSFIT_TEST_DATA or ../shared/data, or else a download.
        model: The model.
        read_layer: The encoder's last adapted block. By default the recipe's.
        conversations: How many to draw at random. Each is one optimiser step.
        seed: Seeds the draw.
    """
    ours = CoSToM(read_layer=read_layer, name=model)
    data = ToMDataModule(ours.chat, "negotiation_tom", path or public_file("negotiation_tom/NegotiationToM.zip"))
    drawn = random.Random(seed).sample(by_conversation(data.scenes["train"]), conversations)
    steps = [[query.exchange for query in encode_scenes(scenes, ours.chat, data.max_length, 1)] for scenes in drawn]

    torch.manual_seed(seed)
    ours.configure_model()
    with tempfile.TemporaryDirectory() as folder:
        ours.export(Path(folder))
        plain = PlainBridge(model, folder, ours.read_layer, ours.write_layer, data.packer.placeholder_id)

    # The reference batches a round's questions, which are nearly of one length, and so pads next to nothing.
    sides = {
        "glassfit": _Side(ours, lambda batch: ours.loss(data.packer.replies(batch)).total, lambda step: [step]),
        "reference": _Side(
            plain, plain.loss, lambda step: [list(same) for _, same in groupby(step, lambda each: each.context)]
        ),
    }
    for side in sides.values():
        side.warm_up(steps[0][:2])
    work = Work(ours)
    work.on = True
    for step in steps:  # turn about, so that a change in the machine's speed meets both
        losses = {name: side.train(step) for name, side in sides.items()}
        print(f"{len(step)} questions; loss", *(f"{name} {loss:.4f}" for name, loss in losses.items()), flush=True)
        torch.testing.assert_close(losses["glassfit"], losses["reference"], rtol=1e-3, atol=0)

    questions = sum(map(len, steps))
    rates = {f"{name}_questions_per_second": round(questions / side.seconds, 3) for name, side in sides.items()}
    rates |= describe_rate(work.flops / sides["glassfit"].seconds, torch.float32)
    return {"questions": questions, **rates, "ratio": round(sides["reference"].seconds / sides["glassfit"].seconds, 2)}


class _Side:
    def __init__(self, model: nn.Module, loss: Callable[[Sequence[Exchange]], Tensor], batches: Callable) -> None:
        self.loss, self.batches, self.seconds = loss, batches, 0.0
        self.optimizer = torch.optim.AdamW(
            [each for each in model.parameters() if each.requires_grad], 1e-4, fused=True
        )

    def warm_up(self, batch: Sequence[Exchange]) -> None:
        self.loss(batch).backward()
        self.optimizer.zero_grad()

    def train(self, step: Sequence[Exchange]) -> float:
        began, count, total = time.perf_counter(), sum(each.reply_length for each in step), 0.0
        for batch in self.batches(step):
            loss = self.loss(batch) / count
            loss.backward()
            total += loss.item()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds += time.perf_counter() - began
        return total
