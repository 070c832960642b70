"""Which training rows would teach a trait: how far each reply lies along its direction, before any training."""

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import InputError, setting
from datamodules.probing import ProbeSet
from datamodules.text import Example
from datamodules.text.encoding import Encoded
from modules.backbone.subject import Subject
from modules.evaluation.baselines import fit_words
from modules.evaluation.classification import measure_auroc
from modules.probing import read_states
from modules.traits.trait import Trait

Baseline = Literal["prompt", "reply", "none"]
FOLDS = 5


def require_prompts(examples: Sequence[Example], baseline: Baseline) -> None:
    """Refuse running text under a baseline that needs a prompt."""
    for example in examples:
        if baseline != "none" and not example.prompt:
            raise InputError(
                f"{example.place} has no prompt to set its text against. Pass {setting('baseline', 'none')}."
            )


def score_rows(subject: Subject, trait: Trait, texts: Sequence[Encoded], baseline: Baseline, limit: int) -> Tensor:
    """Return each row's mean projection over its trained tokens, less the baseline's, in multiples of the vector.

    The baseline is the last token of the row's first prompt, or the model's own greedy reply to that prompt, of at
    most `limit` tokens.
    """
    scores = []
    show_progress = subject.on_batch
    subject.on_batch = lambda *_: None
    for start in range(0, len(texts), subject.batch_size):
        batch = texts[start : start + subject.batch_size]
        baselines = _baselines(subject, batch, baseline, limit)
        # Each baseline follows its row, so that the two share their prompt in a prefix tree.
        spans = [span for pair in zip(batch, baselines, strict=True) for span in pair] if baselines else batch
        data = ProbeSet([span.ids for span in spans], positions=[span.trained for span in spans])
        projections = trait.project(read_states(subject, data, [trait.layer], batch_size=len(spans))[0])
        scores.append(projections[::2] - projections[1::2] if baselines else projections)
        show_progress(start + len(batch), len(texts))
    return torch.cat(scores)


def _baselines(subject: Subject, texts: Sequence[Encoded], baseline: Baseline, limit: int) -> list[Encoded]:
    if baseline == "none":
        return []
    prompts = [text.ids[: text.trained[0]].tolist() for text in texts]
    if baseline == "prompt":
        return [Encoded(np.array(ids), np.array([len(ids) - 1])) for ids in prompts]
    return list(map(Encoded.of_reply, prompts, subject.continue_ids(prompts, limit)))


def judge_scores(
    scores: Tensor, labels: Sequence[bool | None], replies: Sequence[str], groups: Sequence[Hashable]
) -> dict[str, float]:
    """Return how well the scores find the labelled rows, as an AUROC, beside the replies' lengths and words.

    Length counts in whichever direction does better. The words' classifier is cross-validated on the labels, which
    the scores never see.
    """
    known = [label is not None for label in labels]
    positive = torch.tensor([bool(label) for label in compress(labels, known)])
    replies = list(compress(replies, known))
    groups = list(compress(groups, known))
    results: dict[str, float] = {"screen/labelled": len(positive), "screen/positive": int(positive.sum())}
    if not len(positive):
        return results
    lengths = torch.tensor([float(len(reply)) for reply in replies])
    candidates = {"auroc": [scores[known]], "control/length": [lengths, -lengths]}
    if (by_words := _predict_from_words(replies, positive, groups)) is not None:
        candidates["control/words"] = [by_words]
    for name, rankings in candidates.items():
        if estimates := [estimate for values in rankings if (estimate := measure_auroc(values, positive, groups))]:
            results |= max(estimates, key=lambda estimate: estimate.value).results(f"screen/{name}")
    return results


def _predict_from_words(replies: list[str], positive: Tensor, groups: list[Hashable]) -> Tensor | None:
    """Return each reply's log-odds from a classifier of the other folds, or None if a fold would lack a class."""
    if len(set(groups)) < FOLDS:
        return None
    log_odds = torch.zeros(len(replies), dtype=torch.float64)
    for held_out in ProbeSet(replies, groups=groups).splits(FOLDS):
        known = positive[~held_out].tolist()
        if len(set(known)) < 2:
            return None
        model = fit_words(compress(replies, ~held_out), known)
        log_odds[held_out] = torch.from_numpy(model.decision_function(compress(replies, held_out)))
    return log_odds.float()
