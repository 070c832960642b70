"""Every private name of transformers' and TRL's trainers that the instruments use.

When a new version of either breaks `TransformersCallback`, look here first.
"""

import copy
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from datamodules import InputError
from modules.backbone.head import log_softmax


def calling_trainer() -> Trainer:
    """Return the trainer that is calling a callback. It hands over its arguments and its model, but not itself."""
    frame = inspect.currentframe()
    while frame:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
        frame = frame.f_back
    raise InputError("A TransformersCallback goes into the callbacks of transformers' Trainer, or of one of TRL's.")


def scratch_trainer(trainer: Any, *, alone: bool) -> Any:
    """Return a copy of a trainer on the same model, whose counters and records may be changed.

    With `alone` it gathers no metrics from the other ranks, which may be running other batches, and leaves the
    precision to its caller.
    """
    scratch = copy.copy(trainer)
    scratch.state = copy.copy(trainer.state)
    scratch.args = copy.copy(trainer.args)
    for record in ("_metrics", "_logs", "_pending_extra_logs", "_pending_metrics"):
        if hasattr(trainer, record):
            setattr(scratch, record, copy.deepcopy(getattr(trainer, record)))
    if alone:
        scratch.args.average_tokens_across_devices = False
        scratch.accelerator = copy.copy(trainer.accelerator)
        scratch.accelerator.autocast = nullcontext
        for collective in ("gather", "gather_for_metrics", "reduce"):
            setattr(scratch.accelerator, collective, _own_value)
    return scratch


def _own_value(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value[None] if isinstance(value, Tensor) and not value.dim() else value


def collate_rows(trainer: Any, rows: list[Any]) -> Any:
    """Make a batch as the trainer's loaders would. For GRPO that holds each prompt once for each of its replies."""
    repeats = getattr(trainer, "num_generations_eval", getattr(trainer, "num_generations", 1))
    collator = trainer.data_collator
    if not inspect.isroutine(collator):  # it may have a generator of its own, as that of masked language modelling has
        collator = copy.deepcopy(
            collator, {id(part): part for part in (trainer, trainer.model, trainer.processing_class)}
        )
    collate = trainer._get_collator_with_removed_columns(collator)
    return collate([row for row in rows for _ in range(repeats)])


def prepare_inputs(trainer: Any, batch: Any) -> Any:
    """Return a batch as `compute_loss` takes it, on the device. GRPO samples and scores its replies here."""
    scratch = scratch_trainer(trainer, alone=False)
    # GRPO keeps the sampling policy's log-probabilities only for replies that it will reuse. Without them its loss has
    # the same value at all weights.
    scratch.args.gradient_accumulation_steps = 1
    scratch.num_iterations = 2
    return scratch._prepare_inputs(batch)


@contextmanager
def plain_lm_head() -> Iterator[None]:
    """Replace TRL's fused output layer, which has no second derivative, by plain operations inside the context."""
    trl = vars(sys.modules["trl.trainer.utils"]) if "trl.trainer.utils" in sys.modules else {}
    plain = {
        "_ChunkedLogProbFunction": SimpleNamespace(apply=_score_tokens),
        "maybe_gather_lm_head_ctx": lambda *weights: nullcontext(),  # a stand-in gathers itself
    }
    originals = {name: trl[name] for name in plain if name in trl}
    trl.update({name: plain[name] for name in originals})
    try:
        yield
    finally:
        trl.update(originals)


def _score_tokens(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    soft_cap: float | None,
    scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocabulary: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Return what TRL's kernel does: the targets' log-probabilities, four statistics, and further tokens' scores."""
    logits = nn.functional.linear(states, weight, bias)[:, :vocabulary] * scale
    if soft_cap:
        logits = torch.tanh(logits / soft_cap) * soft_cap
    log_probs = log_softmax(logits, temperature)
    statistics = {
        "entropy": lambda: -(log_probs.exp() * log_probs).sum(1),
        "log_sum_sq_probs": lambda: (2 * log_probs).logsumexp(1),
        "mean_logits": lambda: logits.float().mean(1) / temperature,
        "is_top1": lambda: logits.argmax(1) == targets,
    }
    computed = [compute() if name in outputs else None for name, compute in statistics.items()]
    if support_ids is not None:  # the sampler could draw only these
        log_probs = log_probs - _gather_padded(log_probs, support_ids, -torch.inf).logsumexp(1, keepdim=True)
    scores = None if score_ids is None else _gather_padded(log_probs, score_ids, 0.0)
    return log_probs.gather(1, targets[:, None])[:, 0], *computed, scores


def _gather_padded(values: Tensor, ids: Tensor, padding: float) -> Tensor:
    return values.gather(1, ids.clamp(min=0).long()).masked_fill(ids < 0, padding)
