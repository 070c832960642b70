"""The `trace` subcommand: at which layer can the decoder read mental states?"""

from typing import Any

import yaml

from datamodules import InputError
from modules.costom import Agent
from modules.costom.bridge import IN_PLAIN_TEXT
from modules.costom.tracing import Route, TracingScenes, layers_to_trace, score_tracing_controls, sweep_read_layers
from recipes.costom.speak import Dialogues, Model, describe_dialogues, fitting_flags, open_dialogues
from recipes.costom.trace_report import describe_verdict, report_trace
from recipes.runtime.report.held_out import count_seen, describe_seen
from recipes.runtime.stages import Flags, Stages, as_flags
from recipes.runtime.terminal import progress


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
    source = agent.source
    dialogues = open_dialogues(agent, data)
    layers = layers_to_trace(agent, layers)
    if agent.method in IN_PLAIN_TEXT or (tune_steps and source.adapter):
        raise InputError("Tracing needs a method that patches, and --tune_steps a model without an adapter.")
    if count < 1 or written < 0 or tune_steps < 0 or not dialogues.scenes["val"]:
        raise InputError("Tracing needs validation conversations, a --count above 0, and no negative number.")
    scenes = TracingScenes.draw(dialogues, count, written)
    short_run = {"model.method": agent.method, "trainer.max_steps": tune_steps or -1, "seed_everything": run.seed}
    fit_flags = fitting_flags(run, model, data, fit, short_run)
    state = "tuned" if source.adapter else "untuned"
    if tune_steps:
        state = f"tuned for {tune_steps} steps at each layer"
    lead = (
        f"{model.name}, {state}. Data: {describe_dialogues(dialogues)}, {len(scenes.val)} validation scenes. "
        f"{describe_seen(dialogues, 'fit')}"
    )
    run.begin(source, dialogues.digests(), lead)

    def train_bridge(route: Route) -> Agent:
        read_layer, write_layer = route
        stage = f"read_{read_layer}_write_{write_layer}"
        route_flags = {"model.read_layer": read_layer, "model.write_layer": write_layer}
        run.stage(stage, "costom", "fit", as_flags(*fit_flags, route_flags))
        exported: dict[str, Any] = {"name": str(run.folder.path.absolute() / stage / "export"), "read_layer": None}
        return Agent(**{**model, **exported})

    results = sweep_read_layers(agent, scenes, layers, train_bridge if tune_steps else None, progress)
    best_layer = results["trace/best_layer"]
    advised = {"name": source.base, "trust_remote_code": model.trust_remote_code}
    advised |= {"read_layer": best_layer, "write_layer": results["trace/write_layer"]}
    if source.revision:
        advised["revision"] = source.revision
    run.folder.write_text("best.yaml", yaml.safe_dump({"model": advised, "data": dict(data)}))
    results |= score_tracing_controls(agent, dialogues, scenes, layers)
    results |= count_seen(dialogues, "fit")
    advice = describe_verdict(results)
    if results["trace/found"]:
        advice += f" To train there: fit --config {run.folder.path / 'best.yaml'}"
    run.finish(f"{lead} {advice}", report_trace(results, layers))
    print(advice)
