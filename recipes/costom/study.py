"""CoSToM beside its five baselines, on the same contexts."""

import json
from functools import partial
from statistics import fmean
from typing import Annotated, Any, get_args

from datamodules.client import Client
from datamodules.tom.contexts import draw_contexts
from datamodules.tom.rating import Spoken, judge_utterance, read_rubrics, read_sheet, sheet_id, write_sheet
from modules.costom import Agent
from modules.costom.bridge import UNTRAINED, Method
from modules.costom.comparison import Ratings, compare_methods
from recipes.costom.speak import Dialogues, describe_dialogues, fitting_flags, open_dialogues
from recipes.costom.study_report import report_methods
from recipes.runtime.functions import FlagsOf
from recipes.runtime.servers import follow_servers
from recipes.runtime.stages import Flags, Stages, as_flags
from recipes.runtime.terminal import progress


def study(
    run: Stages,
    model: Annotated[Any, FlagsOf(Agent, ("method",))],
    data: Dialogues,
    judge: Client,
    count: int = 32,
    fit: Flags = None,
    rubrics_path: str | None = None,
    ratings_path: str | None = None,
) -> None:
    """Train the bridge and its baselines, and compare their next utterances.

    Args:
        judge: Who scores the utterances. Without one, only the measures that need none are given.
        count: How many contexts to draw from the test split.
        fit: Flags for each `fit`, as in --fit.trainer.max_steps 200. They start from those of --preset.
        rubrics_path: A YAML file of each score's name and rubric, in place of ours.
        ratings_path: This study's sheet.csv, once people have filled it in.
    """
    agent = Agent(**model)
    rubrics = read_rubrics(rubrics_path)
    source = open_dialogues(agent, data)
    shared = {"data": dict(data), "seed_everything": run.seed}
    if judged := bool(judge.url or judge.name):
        judge.check("judge")
    draw_contexts(source.scenes["test"], count, source.seed)
    layers = {"model.read_layer": agent.settings.read_layer, "model.write_layer": agent.settings.write_layer}
    fitting = fitting_flags(run, model, data, fit, layers, {"seed_everything": run.seed})
    lead = f"Model: {model.name}. Data: {describe_dialogues(source)}, {count} test contexts. One seed."
    run.begin(agent.source, source.digests(), lead)
    if judged:
        follow_servers(run.folder, judge=judge)

    results = {}
    records = {}
    for method in get_args(Method):
        method_flags = {"model.method": method}
        if method not in UNTRAINED:
            run.stage(f"{method}/fit", "costom", "fit", as_flags(*fitting, method_flags))
            method_flags["model.name"] = str(run.folder.path.absolute() / method / "fit/export")
        flags = as_flags(shared, {"model": dict(model), "count": count, "questions": True}, layers, method_flags)
        results[method] = run.stage(f"{method}/generate", "costom", "generate", flags)
        with (run.folder.path / method / "generate/predictions.jsonl").open("rb") as lines:
            records[method] = list(map(json.loads, lines))

    spoken: dict[str, list[Spoken]] = {
        method: [(record["dialogue"], record["speaker"], record["prediction"]) for record in rows]
        for method, rows in records.items()
    }
    spoken["real"] = [(record["dialogue"], record["speaker"], record["utterance"]) for record in records["costom"]]
    distinct = sorted({utterance for utterances in spoken.values() for utterance in utterances})
    ratings = Ratings()
    if not (run.folder.path / "sheet.csv").exists():  # someone may be filling it in
        run.folder.write_text("sheet.csv", write_sheet(distinct, list(rubrics)))
    if ratings_path:
        given = read_sheet(ratings_path, set(map(sheet_id, distinct)), list(rubrics))
        means = {key: fmean(values) for key, values in given.items()}
        ratings |= {
            f"raters/{name}": {
                speaker_method: [means.get((sheet_id(utterance), name)) for utterance in utterances]
                for speaker_method, utterances in spoken.items()
            }
            for name in rubrics
        }
    for name, rubric in rubrics.items() if judged else ():
        verdicts = judge.map(partial(judge_utterance, judge, rubric), distinct, progress(f"Judging {name}"))
        scores = {
            utterance: score for utterance, score in zip(distinct, verdicts, strict=True) if isinstance(score, float)
        }
        ratings[name] = {
            method: [scores.get(utterance) for utterance in utterances] for method, utterances in spoken.items()
        }
    findings = report_methods(compare_methods(results, records, ratings), records, ratings)
    run.finish(lead + f" Model-judged by {judge.name}." * judged, findings)
