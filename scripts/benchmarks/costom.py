"""Time CoSToM's training step against a plain implementation with two models, which is our own."""

import random
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.flops import FlopCounter, describe_rate
from benchmarks.inputs import find_public_file
from benchmarks.plain_bridge import PlainBridge
from datamodules.batching import Exchange
from datamodules.tom import ToMDataModule
from datamodules.tom.batches import encode_scenes
from datamodules.tom.scene import by_conversation
from modules.costom import CoSToM

Batch = Sequence[Exchange]


def costom(
    path: str | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    read_layer: int | None = None,
    conversations: int = 2,
    seed: int = 0,
) -> dict[str, float]:
    """Train on NegotiationToM in float32, with glassfit and the plain way, on the same questions and optimiser steps.

    Args:
        path: NegotiationToM.zip. By default the one under GLASSFIT_TEST_DATA, or else a download.
        model: A hub id or a local folder.
        read_layer: The encoder's last adapted block. By default the recipe's.
        conversations: How many conversations to draw at random. Each is one optimiser step.
        seed: Seeds the draw.
    """
    module = CoSToM(read_layer=read_layer, name=model)
    path = path or find_public_file("negotiation_tom/NegotiationToM.zip")
    data = ToMDataModule(module.chat, "negotiation_tom", path)
    global_batches = []
    for scenes in random.Random(seed).sample(by_conversation(data.scenes["train"]), conversations):
        queries = encode_scenes(scenes, module.chat, data.max_length, 1)
        global_batches.append([query.exchange for query in queries])

    torch.manual_seed(seed)
    module.configure_model()
    with tempfile.TemporaryDirectory() as folder:
        module.export(Path(folder))
        plain = PlainBridge(model, folder, module.read_layer, module.write_layer, data.packer.placeholder_id)

    glassfit = _TimedTraining(module, lambda batch: module.loss(data.packer.replies(batch)).total)
    reference = _TimedTraining(plain, plain.loss)
    glassfit.warm_up(global_batches[0][:2])
    reference.warm_up(global_batches[0][:2])
    counter = FlopCounter(module)
    counter.enabled = True
    for batch in global_batches:  # the two alternate, so that a change in the machine's speed affects both
        loss = glassfit.step([batch])
        reference_loss = reference.step(_split_by_round(batch))
        print(f"{len(batch)} questions; loss glassfit {loss:.4f} reference {reference_loss:.4f}", flush=True)
        torch.testing.assert_close(loss, reference_loss, rtol=1e-3, atol=0)

    questions = sum(map(len, global_batches))
    return {
        "questions": questions,
        "glassfit_questions_per_second": round(questions / glassfit.seconds, 3),
        "reference_questions_per_second": round(questions / reference.seconds, 3),
        **describe_rate(counter.flops / glassfit.seconds, torch.float32),
        "ratio": round(reference.seconds / glassfit.seconds, 2),
    }


def _split_by_round(batch: Batch) -> list[Batch]:
    """Return a micro-batch for each round. Its questions are nearly of one length, so it needs almost no padding."""
    return [list(exchanges) for _, exchanges in groupby(batch, lambda exchange: exchange.context)]


class _TimedTraining:
    """Trains a model with AdamW, and adds up the seconds that its steps take."""

    def __init__(self, model: nn.Module, summed_loss: Callable[[Batch], Tensor]) -> None:
        self.summed_loss = summed_loss
        self.seconds = 0.0
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trainable, 1e-4, fused=True)

    def warm_up(self, batch: Batch) -> None:
        self.summed_loss(batch).backward()
        self.optimizer.zero_grad()

    def step(self, micro_batches: Sequence[Batch]) -> float:
        """Take one optimiser step, and return the mean loss per reply token."""
        tokens = sum(exchange.reply_length for batch in micro_batches for exchange in batch)
        mean_loss = 0.0
        began = time.perf_counter()
        for batch in micro_batches:
            loss = self.summed_loss(batch) / tokens
            loss.backward()
            mean_loss += loss.item()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds += time.perf_counter() - began
        return mean_loss
