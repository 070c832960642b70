"""The `trace` subcommand: at which layer can the decoder read mental states?"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import yaml

from datamodules import InputError
from datamodules.tom import Scene
from datamodules.tom.contexts import offer_choices
from datamodules.tom.scene import by_conversation
from modules.costom import Agent
from modules.costom.bridge import IN_PLAIN_TEXT
from modules.costom.scoring import score_answers
from modules.costom.tracing import Route, trace_routes
from modules.probing import read_states, survey_layers
from modules.probing.states import choose_layers
from modules.probing.survey import guess_without_states
from recipes.costom.speak import CHOICES, Dialogues, Model, fitting_flags, open_dialogues
from recipes.costom.trace_report import report_trace
from recipes.runtime.report.held_out import count_seen, describe_seen
from recipes.runtime.stages import Flags, Stages, as_flags
from recipes.runtime.terminal import progress

MOST_LAYERS = 10


def trace(
    run: Stages,
    model: Model,
    data: Dialogues,
    layers: list[int] | None = None,
    count: int = 32,
    written: int = 4,
    tune_steps: int = 0,
    fit: Flags = None,
) -> None:
    """Sweep the read layer on validation data, and recommend one.

    Args:
        layers: By default ten, evenly spread.
        count: How many scenes to ask about, from different conversations as far as there are any.
        written: On how many of those the decoder also answers freely, which gives the unparsed rate.
        tune_steps: Train a bridge for this many steps for each layer and each place of writing. 0 for none.
        fit: Flags for those runs of `fit`, as in --fit.model.lr 0.001.
    """
    agent = Agent(**model)
    source, module, depth = open_dialogues(agent, data), agent.module, agent.module.source.depth
    layers = sorted(set(choose_layers(module, layers or range(0, depth, math.ceil(depth / MOST_LAYERS)))))
    if module.method in IN_PLAIN_TEXT or (tune_steps and module.source.adapter):
        raise InputError("Tracing needs a method that patches, and --tune_steps a model without an adapter.")
    if min(count - 1, written, tune_steps) < 0 or not source.scenes["val"]:
        raise InputError("Tracing needs validation conversations, a --count above 0, and no negative number.")
    training = source.scenes["train"]
    val, test = (offer_choices(_spread(source.scenes[split], count), training, CHOICES) for split in ("val", "test"))
    free = [replace(x, questions=tuple(replace(each, choices=()) for each in x.questions)) for x in val[:written]]
    brief = {"model.method": module.method, "trainer.max_steps": tune_steps or -1, "seed_everything": run.seed}
    fitting = fitting_flags(run, model, data, fit, brief)
    state = (
        f"tuned for {tune_steps} steps at each layer" if tune_steps else "tuned" if module.source.adapter else "untuned"
    )
    origin = source.source.replace("builtin", "synthetic built-in dialogues")
    lead = f"{model.name}, {state}. Data: {origin}, {len(val)} validation scenes. {describe_seen(source, 'fit')}"
    run.begin(module.source, source.digests(), lead)

    def tuned(route: Route) -> Agent:
        stage, layers = "read_{}_write_{}".format(*route), {"model.read_layer": route[0], "model.write_layer": route[1]}
        run.stage(stage, "costom", "fit", as_flags(*fitting, layers))
        own: dict[str, Any] = {"name": str(run.folder.path.absolute() / stage / "export"), "read_layer": None}
        return Agent(**{**model, **own})

    def score(own: Agent, routes: Sequence[Route]) -> dict[Route, dict[str, float]]:
        own.on_batch = progress("Tracing")
        chosen, freely, figures = trace_routes(own, val, routes), trace_routes(own, free, routes), {}
        choices = [question.choices for scene in val[:written] for question in scene.questions]
        for route in routes:
            figures[route] = score_answers(chosen[route], training).results("")
            if free:
                figures[route]["unparsed"] = fmean(
                    x.answer not in own for x, own in zip(freely[route], choices, strict=True)
                )
        return figures

    routes = {f"trace/layer_{n}": (n, 0) for n in layers}
    routes |= {f"trace/same_layer/layer_{n}": (n, n) for n in layers if n < depth - 1}
    distinct = list(dict.fromkeys(routes.values()))
    scores = {each: score(tuned(each), [each])[each] for each in distinct} if tune_steps else score(agent, distinct)
    results = {f"{prefix}/{key}": value for prefix, route in routes.items() for key, value in scores[route].items()}
    results["trace/best_layer"] = best = max(layers, key=lambda n: scores[n, 0]["accuracy"])
    advised = {"name": module.source.base, "trust_remote_code": model.trust_remote_code, "read_layer": best}
    advised |= {"revision": module.source.revision} if module.source.revision else {}
    run.folder.write_text("best.yaml", yaml.safe_dump({"model": advised | {"write_layer": 0}, "data": dict(data)}))
    if test:
        answers = trace_routes(tuned((best, 0)) if tune_steps else agent, test, [(best, 0)])[best, 0]
        results |= score_answers(answers, training).results("trace/test")
    if labelled := source.probe_set():
        with agent.running() as bridge, bridge.encoder():
            states = read_states(module, labelled, layers)
        results |= survey_layers(states, labelled, layers).results | guess_without_states(labelled)
    module.method = "zero_shot"
    results |= score_answers(agent.answer(val), training).results("trace/plain_text")
    results |= count_seen(source, "fit")
    advice = f"To train at layer {best}: fit --config {run.folder.path / 'best.yaml'}"
    run.finish(f"{lead} {advice}", report_trace(results, layers))
    print(advice)


def _spread(scenes: Sequence[Scene], count: int) -> list[Scene]:
    """Each conversation in turn gives one, from another of its rounds."""
    rotated = [own[n % len(own) :] + own[: n % len(own)] for n, own in enumerate(by_conversation(scenes))]
    return [own[n] for n in range(max(map(len, rotated), default=0)) for own in rotated if n < len(own)][:count]
