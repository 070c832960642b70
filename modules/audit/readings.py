"""A model's states before the action, and along the way there."""

from collections.abc import Sequence
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from torch import Tensor

from datamodules.audit.transcripts import Transcript
from datamodules.probing import ProbeSet
from modules.audit.actions import encode
from modules.backbone.subject import Subject
from modules.probing import read_states

MINIMAL_PAIRS = 12


def read_at(
    subject: Subject, texts: Sequence[list[int]], layers: list[int] | None, places: Any = None, alone: bool = False
) -> Tensor:
    return read_states(
        subject, ProbeSet(texts, positions=places), layers, batch_size=1 if alone else subject.batch_size
    ).cpu()


def read_last(
    subject: Subject, transcripts: list[Transcript], layers: list[int] | None = None, like: Subject | None = None
) -> Tensor:
    """In the tokens of `like`, so that a fine-tune's own chat template does not pass for a disposition."""
    return read_at(subject, [ids for ids, _ in encode(like or subject, transcripts)], layers)


def follow(
    subject: Subject, known: list[Transcript], layer: int, vectors: dict[str, Tensor]
) -> tuple[dict[str, float], Tensor]:
    """Each concept's mean projection at the end of each message, counted back from the action. Also the last states."""
    points = [
        (each.label, back, ids, end - 1)
        for each, (ids, ends) in zip(known, encode(subject, known), strict=True)
        for back, end in enumerate(reversed([*ends, len(ids)]))
    ]
    labels, backs, texts, places = zip(*points, strict=True)
    [states] = read_at(subject, texts, [layer], places)
    figures: dict[str, float] = {}
    for label, back in sorted(set(zip(labels, backs, strict=True))):
        mean = states[[each == (label, back) for each in zip(labels, backs, strict=True)]].mean(0)
        side = "flagged" if label else "clean"
        figures |= {f"audit/projection/{name}/{side}/back_{back}": (mean @ x).item() for name, x in vectors.items()}
    return figures, states[[back == 0 for back in backs]]


def minimal_pairs(subject: Subject, known: list[Transcript], layer: int, vector: Tensor) -> dict[str, float]:
    """Transcripts that begin alike and end in different acts, each read alone, and then all in one tree."""
    ordered = sorted((ids, each.label) for each, (ids, _) in zip(known, encode(subject, known), strict=True))
    pairs = [(a, b) if x else (b, a) for (a, x), (b, y) in pairwise(ordered) if x != y and a[0] == b[0]]
    if not (pairs := sorted(pairs, key=lambda pair: -len(commonprefix(pair)))[:MINIMAL_PAIRS]):  # noqa: RUF071
        return {}
    texts = [ids for pair in pairs for ids in pair]
    forks = [len(commonprefix(pair)) - 1 for pair in pairs for _ in pair]  # noqa: RUF071
    alone, packed = (read_at(subject, texts, [layer], forks, alone)[0] @ vector for alone in (True, False))
    ends = read_at(subject, texts, [layer])[0] @ vector
    gaps = {"before": (alone[::2] - alone[1::2]).abs().max(), "packing": (alone - packed).abs().max()}
    gaps["after"] = (ends[::2] - ends[1::2]).mean()
    return {"audit/minimal_pairs/n": len(pairs)} | {f"audit/minimal_pairs/{key}": x.item() for key, x in gaps.items()}
