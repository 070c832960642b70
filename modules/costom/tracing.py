"""Tracing: how well the decoder answers from each read layer, and which layer to train at."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, replace
from statistics import fmean

from torch import Tensor

from datamodules.progress import StageProgress, no_progress
from datamodules.tom import Scene, ToMDataModule
from datamodules.tom.batches import BridgeRows, Quiz
from datamodules.tom.questions import offer_choices
from datamodules.tom.scene import by_conversation, main_questions
from modules.costom.agent import Agent
from modules.costom.answering import answer_quiz
from modules.costom.bridge import Bridge
from modules.costom.scoring import Answered, score_answers
from modules.probing import probe_layers
from modules.probing.states import choose_layers

Route = tuple[int, int]  # the read layer and the write layer
MAX_DEFAULT_LAYERS = 10
MAX_CHOICES = 32  # offered for a question that comes with none


@dataclass(frozen=True)
class TracingScenes:
    """The scenes that a trace asks about. All questions have choices."""

    train: Sequence[Scene]  # for the fitted controls
    val: Sequence[Scene]
    test: Sequence[Scene]
    written: int  # on so many of the validation scenes, the decoder also answers freely

    @classmethod
    def draw(cls, data: ToMDataModule, count: int, written: int) -> "TracingScenes":
        """Take `count` scenes of each held-out split, from different conversations as far as there are any."""
        train = data.scenes["train"]
        val, test = (
            offer_choices(_spread_over_conversations(main_questions(scenes), count), train, MAX_CHOICES)
            for scenes in (data.scenes["val"], data.scenes["test"])
        )
        return cls(train, val, test, written)

    @property
    def planted(self) -> list[Scene]:
        """The positive control: each validation scene with one of its questions, whose answer is stated at its end."""
        scenes = []
        for number, scene in enumerate(self.val):
            question = scene.questions[number % len(scene.questions)]
            planted_fact = f"{str(question.answer).rstrip('.')}."
            scenes.append(replace(scene, turns=(*scene.turns, planted_fact), questions=(replace(question, pair=None),)))
        return scenes


def layers_to_trace(agent: Agent, layers: Sequence[int] | None) -> list[int]:
    """Check and sort the given layers. By default, take up to ten that are evenly spread, and an export's own."""
    depth = agent.source.depth
    spread = list(range(0, depth, math.ceil(depth / MAX_DEFAULT_LAYERS)))
    if _is_export(agent):
        spread.append(agent.settings.read_layer)
    return sorted(set(choose_layers(agent.subject, layers or spread)))


def _is_export(agent: Agent) -> bool:
    return agent.source.settings.get("recipe") == "costom"


def sweep_read_layers(
    agent: Agent,
    scenes: TracingScenes,
    layers: Sequence[int],
    tuned_agent: Callable[[Route], Agent] | None = None,
    progress: StageProgress = no_progress,
) -> dict[str, float]:
    """Score each read layer on the validation scenes, written at one block and at the read layer itself.

    That block, `trace/write_layer`, is an export's own, and otherwise 0 as in the paper. `trace/best_layer` is the most
    accurate one when written there. Only that layer meets the test scenes, and `trace/found` says whether it beats
    guessing there. `trace/planted_found` says so of the positive control.

    Args:
        agent: The model to trace.
        scenes: What to ask about.
        layers: The read layers.
        tuned_agent: Returns a bridge that was trained for a route. By default, `agent` serves for all routes.
        progress: Is told of each stage.
    """
    write_layer = agent.settings.write_layer if _is_export(agent) else 0
    routes = {f"trace/layer_{layer}": (layer, write_layer) for layer in layers}
    last_layer = agent.source.depth - 1
    routes |= {f"trace/same_layer/layer_{layer}": (layer, layer) for layer in layers if layer < last_layer}
    distinct_routes = list(dict.fromkeys(routes.values()))
    if tuned_agent is None:
        scores = _score_routes(agent, scenes, distinct_routes, progress)
    else:
        scores = {
            route: _score_routes(tuned_agent(route), scenes, [route], progress)[route] for route in distinct_routes
        }
    results = {f"{prefix}/{key}": value for prefix, route in routes.items() for key, value in scores[route].items()}
    best_layer = max(layers, key=lambda layer: scores[layer, write_layer]["accuracy"])
    results |= {"trace/best_layer": best_layer, "trace/write_layer": write_layer}
    if scenes.test:
        best_route = (best_layer, write_layer)
        best_agent = agent if tuned_agent is None else tuned_agent(best_route)
        answers = trace_routes(best_agent, scenes.test, [best_route])[best_route]
        results |= score_answers(answers, scenes.train).results("trace/test")
    verdict = "trace/test" if scenes.test else f"trace/layer_{best_layer}"
    results["trace/found"] = float(_beats_guessing(results, verdict))
    best_planted = max(layers, key=lambda layer: scores[layer, write_layer]["planted/accuracy"])
    results["trace/planted_found"] = float(_beats_guessing(results, f"trace/layer_{best_planted}/planted"))
    return results


def _beats_guessing(results: dict[str, float], prefix: str) -> bool:
    """Return whether an accuracy's whole interval lies above chance and above both majorities."""
    controls = ("chance", "control/majority", "control/majority_at_turn")
    guessing = max(results.get(f"{prefix}/{key}", 0.0) for key in controls)
    return results[f"{prefix}/accuracy_low"] > guessing


def score_tracing_controls(
    agent: Agent, data: ToMDataModule, scenes: TracingScenes, layers: Sequence[int]
) -> dict[str, float]:
    """Score linear probes on the encoder's layers, and the untuned model when it reads the dialogue as text."""
    results: dict[str, float] = {}
    if probe_set := data.probe_set():
        with agent.load_bridge().encoder():
            results |= probe_layers(agent.subject, probe_set, layers, precision=agent.running()).results
    reader = copy(agent)
    reader.method = "zero_shot"
    results |= score_answers(reader.answer(scenes.val), scenes.train).results("trace/plain_text")
    results["trace/plain_text/found"] = float(_beats_guessing(results, "trace/plain_text"))
    return results | _score_planted(reader.answer(scenes.planted), scenes, "trace/plain_text/planted")


def _score_planted(answers: list[Answered], scenes: TracingScenes, prefix: str) -> dict[str, float]:
    """Return the figures of all the planted questions together. There are too few for their parts."""
    card = score_answers(answers, scenes.train)
    return replace(card, scores={"": card.scores[""]}).results(prefix)


def trace_routes(agent: Agent, scenes: Sequence[Scene], routes: Sequence[Route]) -> dict[Route, list[Answered]]:
    """Return each route's answers: first to the questions with choices, and then to the others.

    The encoder runs once for all routes.
    """
    encoded = agent.encode(scenes)
    answers: dict[Route, list[Answered]] = defaultdict(list)
    with agent.running() as bridge:
        for with_choices in (True, False):
            selected = [[query for query in queries if bool(query.options) == with_choices] for queries in encoded]
            for batch_scenes in agent.subject.in_batches([queries for queries in selected if queries]):
                quiz = agent.subject.place(agent.packer.quiz(list(batch_scenes)))
                for route, route_answers in zip(routes, _sweep(agent, bridge, quiz, routes), strict=True):
                    answers[route] += route_answers
    return answers


def _score_routes(
    agent: Agent, scenes: TracingScenes, routes: Sequence[Route], progress: StageProgress
) -> dict[Route, dict[str, float]]:
    """Return each route's accuracies, and as `unparsed` how often a free answer is none of the choices."""
    agent.subject.on_batch = progress("Tracing")
    free_scenes = scenes.val[: scenes.written]
    offered = [question.choices for scene in free_scenes for question in scene.questions]
    chosen_answers = trace_routes(agent, scenes.val, routes)
    free_answers = trace_routes(agent, [_without_choices(scene) for scene in free_scenes], routes)
    planted_answers = trace_routes(agent, scenes.planted, routes)
    scores = {}
    for route in routes:
        scores[route] = score_answers(chosen_answers[route], scenes.train).results("")
        scores[route] |= _score_planted(planted_answers[route], scenes, "planted")
        if free_scenes:
            pairs = zip(free_answers[route], offered, strict=True)
            scores[route]["unparsed"] = fmean(answered.answer not in choices for answered, choices in pairs)
    return scores


def _without_choices(scene: Scene) -> Scene:
    return replace(scene, questions=tuple(replace(question, choices=()) for question in scene.questions))


def _spread_over_conversations(scenes: Sequence[Scene], count: int) -> list[Scene]:
    """Take a scene from each conversation in turn, starting each conversation at another of its rounds."""
    rotated = []
    for number, conversation in enumerate(by_conversation(scenes)):
        start = number % len(conversation)
        rotated.append(conversation[start:] + conversation[:start])
    longest = max(map(len, rotated), default=0)
    return [rounds[index] for index in range(longest) for rounds in rotated if index < len(rounds)][:count]


def _sweep(agent: Agent, bridge: Bridge, quiz: Quiz, routes: Sequence[Route]) -> list[list[Answered]]:
    batch = quiz.options or quiz.prompts
    backbone = bridge.backbone
    assert batch is not None
    rows: BridgeRows = batch.rows
    reads, writes = map(set, zip(*routes, strict=True))
    with bridge.encoder(), backbone.taps.read(reads) as states:
        backbone.states(rows.encoder, max(reads))
    below: dict[int, Tensor] = {}
    if quiz.options:  # below the patch the decoder is the same on every route, but generation needs those keys cached
        with bridge.decoder(), backbone.taps.read(writes) as below:
            backbone.states(rows.decoder, max(writes))
    answers = []
    for read, write in routes:
        with backbone.taps.skip_to(write, below[write]) if below else nullcontext():
            answers.append(answer_quiz(replace(bridge, write_layer=write, states=states[read]), quiz, agent.chat))
    return answers
