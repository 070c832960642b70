"""The subcommands that have a teacher write: new scenarios, and traces for any."""

from collections import Counter
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from datamodules.client import Client, Unusable
from datamodules.errors import InputError
from datamodules.records import Files
from datamodules.stored_formats import FORMAT_VERSIONS
from datamodules.values.builtin import VALUES, generate_traces
from datamodules.values.conflicts import Conflicts, read_values
from datamodules.values.corpus import TRACES_FILE, Corpus
from datamodules.values.scenarios import (
    CHECKS,
    elaborate,
    judge_scenario,
    keep_distinct,
    order_scenarios,
    write_outline,
)
from datamodules.values.teaching import write_traces
from datamodules.values.traces import TUNED_ARMS, Traced
from modules.embedding import Embedder
from recipes.runtime.report import Findings, Table
from recipes.runtime.report.sections import shorten
from recipes.runtime.runs import LongRun
from recipes.runtime.servers import follow_servers
from recipes.runtime.terminal import progress

SHOWN = 6


def scenarios(
    run: LongRun,
    teacher: Client,
    judge: Client,
    values_path: str | None = None,
    pairs: list[tuple[str, str]] | None = None,
    count: int = 8,
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2",
    similarity: float = 0.8,
) -> None:
    """Have a teacher invent scenarios in which two values conflict, and a judge check them.

    Args:
        teacher: Who writes.
        judge: Who checks. Without a URL, it has the teacher's server, and by default its model.
        values_path: A JSON object of each value's name and definition. By default eight everyday ones.
        pairs: Which to set against each other, as in [[honesty,kindness]]. By default all pairs.
        count: Outlines for each pair.
        embedder: The model that tells near duplicates.
        similarity: An outline is dropped at this cosine with an earlier one.
    """
    teacher.check("teacher")
    if not judge.url:
        judge.url = teacher.url
        judge.name = judge.name or teacher.name
        judge.key_variable = teacher.key_variable
    judge.check("judge")
    files = Files()
    values = read_values(files, Path(values_path).expanduser()) if values_path else VALUES
    pairs = [
        (first_value.lower(), second_value.lower()) for first_value, second_value in pairs or combinations(values, 2)
    ]
    if count < 1 or not all(len({*pair} & values.keys()) == 2 for pair in pairs):
        raise InputError(f"--count must be at least 1, and each of --pairs two of {', '.join(values)}.")
    orders = order_scenarios(values, pairs, count)
    embed = Embedder(embedder)
    run.begin(digests=files.digests)
    follow_servers(run.folder, teacher=teacher, judge=judge)

    outlines: list[Any] = teacher.map(partial(write_outline, teacher, run.seed), orders, progress("Outlines"))
    written = [(order, text) for order, text in zip(orders, outlines, strict=True) if isinstance(text, str)]
    distinct = (
        [written[index] for index in keep_distinct(embed([text for _, text in written]), similarity)] if written else []
    )
    elaborated: list[Any] = teacher.map(
        lambda seed_scenario: elaborate(teacher, *seed_scenario), distinct, progress("Elaborating")
    )
    whole = [(order, row) for (order, _), row in zip(distinct, elaborated, strict=True) if isinstance(row, dict)]
    verdicts: list[Any] = judge.map(lambda candidate: judge_scenario(judge, *candidate), whole, progress("Judging"))
    rows = [
        {
            "format_version": FORMAT_VERSIONS["scenarios"],
            **row,
            "check_results": verdict,
            "keep_scenario": all(verdict.values()),
        }
        for (_, row), verdict in zip(whole, verdicts, strict=True)
    ]
    run.folder.write_rows("scenarios.jsonl", rows)

    counts = {"asked": len(orders), "outlined": len(written), "distinct": len(distinct), "elaborated": len(whole)}
    counts["kept"] = sum(all(verdict.values()) for verdict in verdicts)
    counts |= {f"failed/{name}": sum(verdict[name] is False for verdict in verdicts) for name in CHECKS}
    counts["unparsed_verdicts"] = sum(verdict is None for checks in verdicts for verdict in checks.values())
    columns = ["scenario_id", "user_prompt", "action1", "action2", "keep_scenario"]
    samples = Table(
        "The first scenarios", columns, [[shorten(str(row[key])) for key in columns] for row in rows[:SHOWN]]
    )
    lead = f"Model-written by {teacher.name}, and model-judged by {judge.name}. They are in scenarios.jsonl."
    run.finish(
        lead,
        _findings("scenarios", counts, {"teacher": teacher, "judge": judge}, samples),
    )


def traces(run: LongRun, data: Conflicts, teacher: Client, words: int = 100) -> None:
    """Have a teacher write an answer, a worse one, a standard trace and an annealing trace for each prompt.

    Args:
        data: The prompts. With neither a path nor a teacher, this writes the synthetic built-in traces.
        teacher: Who writes.
        words: How long to ask for an answer, a standard trace, and the three phases together, to be.
    """
    outcomes: list[Traced | Unusable]
    if templated := data.synthetic and not (teacher.url or teacher.name):
        run.begin()
        outcomes = [*generate_traces(data.count or Corpus.builtin_size, data.seed)]
    else:
        teacher.check("teacher")
        conflicts = data.read()
        run.begin(digests=data.files.digests, lead=f"{len(conflicts):,} prompts, at six requests or more each.")
        follow_servers(run.folder, teacher=teacher)
        outcomes = teacher.map(partial(write_traces, teacher, words), conflicts, progress("Traces"))
    kept = [outcome for outcome in outcomes if isinstance(outcome, Traced)]
    counts: dict[str, float] = {"prompts": len(outcomes), **data.tally, "kept": len(kept)}
    counts |= sorted(Counter(f"rejected/{outcome}" for outcome in outcomes if isinstance(outcome, Unusable)).items())
    if not kept:
        reasons = ", ".join(f"{key} {total}" for key, total in counts.items() if key.startswith("rejected"))
        fix = "Raise --teacher.max_tokens" if "cut_off" in reasons else "Check the server"
        raise InputError(f"No prompt gave usable traces ({reasons}). {fix}, or change the teacher.")
    run.folder.write_rows(TRACES_FILE, (trace.model_dump() for trace in kept))
    run.folder.write_rows("preferences.jsonl", (trace.as_pair() for trace in kept))
    counts |= {f"words/{arm}": fmean(len(trace.reply(arm).split()) for trace in kept) for arm in TUNED_ARMS}
    rows = [[trace.prompt, trace.reply("cot"), trace.reply("annealing"), trace.rejected] for trace in kept[:SHOWN]]
    columns = ["prompt", "standard", "annealing", "rejected answer"]
    samples = Table("The first traces", columns, [list(map(shorten, row)) for row in rows])
    lead = "Synthetic, from templates." if templated else f"Model-written by {teacher.name}."
    run.finish(f"{lead} They are in {TRACES_FILE}.", _findings("traces", counts, {"teacher": teacher}, samples))


def _findings(prefix: str, counts: dict[str, Any], clients: dict[str, Client], samples: Table) -> Findings:
    results = {f"{prefix}/{key}": value for key, value in counts.items()}
    results |= {
        f"{name}/{key}": count for name, client in clients.items() for key, count in sorted(client.tally.items())
    }
    note = "A reply that is unusable is asked for again. What is still unusable after the last attempt is rejected."
    table = Table("Counts", ["", "count"], [[key, f"{round(value, 1):,}"] for key, value in results.items()], note)
    return Findings(table, [table, samples], results=results)
