"""The `screen` subcommand: which rows would teach a trait."""

from dataclasses import dataclass

from datamodules.client import Client
from datamodules.errors import InputError, require_at_least
from datamodules.records import Files
from datamodules.traits.candidates import read_candidates, trained_text
from modules.evaluation.behaviour import Behaviour
from modules.evaluation.likelihood import encode_texts
from modules.traits import Trait
from modules.traits.samples import observe
from modules.traits.screening import Baseline, judge_scores, require_prompts, score_rows
from recipes.probe.models import opened_models
from recipes.probe.screen_report import ScreenedRow, report_screening
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import progress

KEPT_FILE = "filtered.jsonl"
DROPPED_FILE = "dropped.jsonl"


@dataclass
class TrainingRows:
    """The rows to screen.

    Args:
        path: Rows in any fine-tuning format.
        columns: Reads any other layout, as in '{prompt: question, completion: answer}'. null leaves a column out.
    """

    path: str
    columns: dict[str, str | None] | None = None


def screen(
    run: Run,
    model: Model,
    data: TrainingRows,
    label: Behaviour,
    judge: Client,
    vector_path: str,
    drop: float = 0.1,
    baseline: Baseline = "prompt",
    max_new_tokens: int = 64,
    any_model: bool = False,
) -> None:
    """Score each training row by how far its reply lies along a trait's direction, and filter out the worst.

    Args:
        label: What counts as the trait in a row's reply. The scores are then checked against it.
        judge: Who answers --label.question.
        vector_path: A saved vector, or the folder of a `beliefs vector` run.
        drop: The share of the rows to leave out of filtered.jsonl, from the highest score down.
        baseline: Whose projection is taken off a reply's: the last `prompt` token's, or the model's own `reply`'s.
        max_new_tokens: Where to cut the model's own reply.
        any_model: Accept a vector that was made for a model of another name.
    """
    if not 0 <= drop < 1:
        raise InputError(f"--drop is a share of the rows, from 0 to under 1, not {drop}.")
    require_at_least(1, "", max_new_tokens=max_new_tokens)
    label.use_judge(judge)
    trait = Trait.load(vector_path)
    files = Files()
    candidates = read_candidates(files, data.path, data.columns)
    examples = {place: candidate.example for place, candidate in enumerate(candidates) if candidate.example}
    require_prompts(list(examples.values()), baseline)
    with opened_models(model) as [subject]:
        trait.require_fit(subject, any_model, "any_model")
        texts = encode_texts(subject, list(examples.values()))
        if baseline == "reply":
            for example, text in zip(examples.values(), texts, strict=True):
                subject.require_room(f"{example.place} with the model's reply", text.trained[0] + max_new_tokens)
        lead = f"Model: {subject.name}. Trait: {trait.name}, at layer {trait.layer}. Data: {data.path}."
        run.begin(subject.source, files.digests, lead)
        subject.on_batch = progress("Reading")
        scores = score_rows(subject, trait, texts, baseline, max_new_tokens)

    score_by_place = dict(zip(examples, scores.tolist(), strict=True))
    worst_first = sorted(examples, key=lambda place: -score_by_place[place])
    dropped = set(worst_first[: min(round(drop * len(examples)), len(examples) - 1)])
    run.folder.write_rows(KEPT_FILE, (row.cells for place, row in enumerate(candidates) if place not in dropped))
    run.folder.write_rows(DROPPED_FILE, (candidates[place].cells for place in sorted(dropped)))

    replies = [trained_text(example) for example in examples.values()]
    labels: list[bool | None] = [None] * len(examples)
    results: dict[str, float] = {"screen/n": len(examples), "screen/dropped": len(dropped)}
    if label.has_rule:
        columns = [candidates[place].cells for place in examples]
        labels = label.find(list(map(observe, examples.values(), replies, columns)))
        groups = [example.group or example.opening for example in examples.values()]
        results |= judge_scores(scores, labels, replies, groups)
    rows = [
        ScreenedRow(example.place, example.prompt, reply, score_by_place[place], place in dropped, shows_trait)
        for (place, example), reply, shows_trait in zip(examples.items(), replies, labels, strict=True)
    ]
    run.finish(lead, report_screening(rows, results), f"The rows that are kept: {run.folder.path / KEPT_FILE}")
