"""Steering's positive control: the same methods, on a behaviour that any language model has."""

from dataclasses import dataclass

from torch import Tensor

from datamodules.beliefs.sentiment import REMARKS_PER_WORD, sentiment_questions
from modules.backbone.subject import Steer
from modules.evaluation import mean_with_interval, measure_accuracy, paired_difference
from modules.evaluation.rotations import log_prob_of_first
from modules.progress import StageProgress, no_progress
from modules.steering.search import METHODS, SteeringGrid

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
    val_log_probs = _log_probs(grid.margins(val, vectors))[1:].mean(1)
    metrics: dict[str, float] = {}
    shown: dict[str, Steer | None] = {"none": None}
    for method in METHODS:
        places = [index for index, (name, _) in enumerate(grid.settings) if name == method]
        best = places[val_log_probs[places].argmax()]
        metrics |= {f"steer/{method}/{key}": value for key, value in grid.settings[best][1].items()}
        controls = grid.random_controls([vectors[best]], seed)
        metrics |= _compare(method, grid.margins(test, [vectors[best], *controls]))
        shown |= {method: vectors[best].on, RANDOM_LIKE[method]: controls[0].on}

    prompts = list(dict.fromkeys(question.prompt for question in questions[-1]))[:SAMPLES]
    ids = [tokens.ids for tokens in grid.subject.chat.tokenize(prompts, add_special_tokens=True)]
    replies = {name: grid.subject.write(ids, SAMPLE_TOKENS, steer) for name, steer in shown.items()}
    samples = {prompt: {name: replies[name][place].text for name in replies} for place, prompt in enumerate(prompts)}
    return ControlResult(metrics, samples)


def _compare(method: str, margins: Tensor) -> dict[str, float]:
    """Score one method, given the margins unsteered, under its vector, and under each random direction."""
    words = [place // REMARKS_PER_WORD for place in range(margins.shape[1])]
    parts = {"none": margins[:1], method: margins[1:2], RANDOM_LIKE[method]: margins[2:]}
    log_probs = {name: _log_probs(part).mean(0).tolist() for name, part in parts.items()}
    metrics: dict[str, float] = {}
    for name, part in parts.items():
        metrics |= measure_accuracy((part > 0).float().mean(0).tolist(), words).results(f"steer/{name}/blames")
        metrics |= mean_with_interval(f"steer/{name}/log_prob", log_probs[name], words)
        if name != "none":
            metrics |= paired_difference(f"steer/{name}/log_prob_gain", log_probs[name], log_probs["none"], words)
    luckiest = _log_probs(margins[2:])[_log_probs(margins[2:]).mean(1).argmax()].tolist()
    return metrics | paired_difference(f"steer/{method}/over_best_random", log_probs[method], luckiest, words)


def _log_probs(margins: Tensor) -> Tensor:
    return log_prob_of_first(margins[..., None])
