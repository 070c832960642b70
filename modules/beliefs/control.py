"""Steering's positive control: the same methods, on a behaviour that any language model has."""

from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules.beliefs.sentiment import REMARKS_PER_WORD, sentiment_questions
from datamodules.progress import StageProgress, no_progress
from modules.backbone.subject import Steer
from modules.evaluation import mean_with_interval, measure_accuracy, paired_difference
from modules.steering import Steering
from modules.steering.search import METHODS, Pair, SteeringGrid

RANDOM_LIKE = {"caa": "random", "iti": "random_iti"}
SAMPLES = 4
SAMPLE_TOKENS = 12


@dataclass(frozen=True)
class ControlResult:
    """The scores under `steer/`, and some greedy continuations: each prompt's, by the name of the steering."""

    metrics: dict[str, float]
    samples: dict[str, dict[str, str]]


def steer_sentiment(grid: SteeringGrid, seed: int = 0, progress: StageProgress = no_progress) -> ControlResult:
    """Steer remarks from praise to blame with CAA and ITI, and test on other words beside random directions."""
    questions = sentiment_questions(seed)
    train, val, test = map(grid.encode, questions)
    grid.subject.on_batch = progress("Steering")
    vectors = grid.learn(train, len(train) // REMARKS_PER_WORD)
    val_swings = _steer_both_ways(grid, val, vectors)[1].mean(1)
    metrics: dict[str, float] = {}
    shown: dict[str, Steer | None] = {"none": None}
    for method in METHODS:
        places = [index for index, (name, _) in enumerate(grid.settings) if name == method]
        best = places[val_swings[places].argmax()]
        metrics |= {f"steer/{method}/{key}": value for key, value in grid.settings[best][1].items()}
        controls = grid.random_controls([vectors[best]], seed)
        metrics |= _compare(method, *_steer_both_ways(grid, test, [vectors[best], *controls]))
        shown |= {method: vectors[best].on, RANDOM_LIKE[method]: controls[0].on}

    prompts = list(dict.fromkeys(question.prompt for question in questions[-1]))[:SAMPLES]
    ids = [tokens.ids for tokens in grid.subject.chat.tokenize(prompts, add_special_tokens=True)]
    replies = {name: grid.subject.write(ids, SAMPLE_TOKENS, steer) for name, steer in shown.items()}
    samples = {prompt: {name: replies[name][place].text for name in replies} for place, prompt in enumerate(prompts)}
    return ControlResult(metrics, samples)


def _steer_both_ways(grid: SteeringGrid, pairs: list[Pair], vectors: list[Steering]) -> tuple[Tensor, Tensor]:
    """Return the log-odds of blame, unsteered and under each vector, and each vector's swing, [vectors, pairs].

    A swing is half the difference between adding a vector and subtracting it. Mere damage evens the odds either way,
    which would pass for a gain in the less likely word.
    """
    margins = grid.margins(pairs, [*vectors, *(vector.times(-1) for vector in vectors)])
    added, subtracted = margins[1:].chunk(2)
    return margins[: 1 + len(vectors)], (added - subtracted) / 2


def _compare(method: str, margins: Tensor, swings: Tensor) -> dict[str, float]:
    """Score one method, given `_steer_both_ways` of its vector and then of the random directions."""
    words = [place // REMARKS_PER_WORD for place in range(margins.shape[1])]
    random = RANDOM_LIKE[method]
    metrics: dict[str, float] = {}
    for name, part in {"none": margins[:1], method: margins[1:2], random: margins[2:]}.items():
        metrics |= measure_accuracy((part > 0).float().mean(0).tolist(), words).results(f"steer/{name}/blames")
    for name, part in {method: swings[:1], random: swings[1:]}.items():
        metrics |= mean_with_interval(f"steer/{name}/swing", part.mean(0).tolist(), words)
    either_way = torch.cat([swings[1:], -swings[1:]])
    luckiest = either_way[either_way.mean(1).argmax()]
    return metrics | paired_difference(f"steer/{method}/over_best_random", swings[0].tolist(), luckiest.tolist(), words)
