"""The `steer` subcommand: the paper's comparison of CAA and ITI."""

from collections.abc import Sequence
from itertools import product
from os.path import commonprefix
from typing import Any, get_args

import torch

from datamodules.beliefs.stories import Asked, Stories, ask
from datamodules.beliefs.templates import Task
from datamodules.errors import InputError, require_at_least
from datamodules.text.encoding import Encoder
from modules.backbone.subject import Subject
from modules.probing.states import choose_layers
from modules.steering import Steering
from modules.steering.learning import Contrast
from modules.steering.scoring import choose_setting, score_steering
from modules.steering.sweep import Fork, sweep
from recipes.beliefs.report import report_steering
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import progress

MOST_LAYERS = 10


def steer(
    run: Run,
    model: Model,
    data: Stories,
    layers: list[int] | None = None,
    caa_alphas: tuple[float, ...] = (1.0, 1.5, 2.0),
    heads: tuple[int, ...] = (4, 16),
    iti_alphas: tuple[float, ...] = (5.0, 10.0, 20.0),
    random: int = 5,
) -> None:
    """Steer towards right answers on beliefs with CAA and ITI, beside random directions.

    Args:
        layers: Where to try CAA. By default up to ten, evenly spread.
        caa_alphas: Multiples of the difference of means.
        heads: How many ITI may shift.
        iti_alphas: Multiples of each head's standard deviation.
        random: How many directions to draw for each chosen vector, in its places and with its norm.
    """
    subject, (train, val, test) = Subject(**model), data.for_steering
    require_at_least(1, "", random=random, heads=min(heads, default=0))
    if not (caa_alphas and iti_alphas):
        raise InputError("Give --caa_alphas and --iti_alphas a strength or more each.")
    if max(heads) > (most := subject.source.depth * subject.source.config.get_text_config().num_attention_heads):
        raise InputError(f"The model has {most} heads, so --heads must lie from 1 to that.")
    layers = choose_layers(subject, layers or range(0, depth := subject.source.depth, -(-depth // MOST_LAYERS)))
    tasks = get_args(Task)
    shown, tuned, tested = (
        _encode(subject, ask(*own)) for own in ((train, tasks[:1]), (val, tasks[:1]), (test, tasks))
    )
    lead = (
        f"Model: {model.name}. Data: {data.describe()}. Vectors come from Forward Belief in {len(train)} templates, "
        f"settings are chosen on {len(val)} more, and {len(test)} are tested."
    )
    run.begin(subject.source, data.files.digests, lead)

    subject.on_batch = progress("Reading")
    texts = [ids for pair in shown for ids in pair]
    contrast = Contrast.read(subject, texts, [n * len(train) // len(texts) for n in range(len(texts))])
    settings: list[tuple[str, dict[str, Any]]] = [
        ("caa", {"layer": n, "alpha": a}) for a, n in product(caa_alphas, layers)
    ]
    settings += [("iti", {"heads": k, "alpha": a}) for a, k in product(iti_alphas, heads)]
    vectors = [
        (contrast.caa(x["layer"]) if kind == "caa" else contrast.iti(x["heads"])).times(x["alpha"])
        for kind, x in settings
    ]

    def margins(stage: str, pairs: Sequence[list[list[int]]], tried: list[Steering], templates: int) -> torch.Tensor:
        subject.on_batch = progress(stage)
        return sweep(subject, list(map(_fork, pairs)), tried).view(1 + len(tried), templates, -1, 2, 2)

    right = margins("Choosing", tuned, vectors, len(val)) > 0
    chosen = {kind: choose_setting(right[1:, :, 0], settings, kind) for kind in ("caa", "iti")}
    for kind, n in chosen.items():
        with run.folder.staged(f"{kind}.safetensors") as path:
            vectors[n].save(path)
    noise = [vectors[own].random_like(1000 * run.seed + n) for own in chosen.values() for n in range(random)]
    results = score_steering(right, margins("Testing", tested, vectors + noise, len(test)) > 0, settings, chosen)
    run.finish(lead, report_steering(results, right, settings))


def _encode(subject: Subject, questions: Sequence[Asked]) -> list[list[list[int]]]:
    """Each question's prompt with the right answer, and with the wrong one."""
    encoder = Encoder(subject.chat)
    pairs = [[x.ids.tolist() for x in encoder.encode_continuations(each.prompt, each.options)] for each in questions]
    for each, pair in zip(questions, pairs, strict=True):
        subject.require_room(each.place, max(map(len, pair)))
    return pairs


def _fork(pair: list[list[int]]) -> Fork:
    shared: Any = commonprefix(pair)  # noqa: RUF071 (no paths)
    return Fork(shared, (pair[0][len(shared)], pair[1][len(shared)]))
