"""Written plans and their scores, as text and tables."""

import random
import re
from collections.abc import Sequence
from typing import Any

from datamodules.planning.datamodule import PlanDataModule
from datamodules.planning.text import write_prompt
from modules.plansformer import Attempt
from modules.plansformer.scoring import FAILURES
from recipes.runtime.report.probes import tabulate_probes
from recipes.runtime.report.sections import Findings, Table, with_interval

SAMPLES = 8
PARTS = {"test": "Test problems", "test/ood": "Problems of held-out sizes, out of distribution"}


def describe_training(data: PlanDataModule, census: dict[str, float]) -> str:
    """Say what the model will train on, and how that overlaps the tests."""
    covered = [
        f"{value:.0%} at {key.split('/')[2]}".replace("_", " ") for key, value in census.items() if "coverage" in key
    ]
    return (
        f"An example, with its trained tokens between ⟦ and ⟧:\n{data.encoder.show(data.encoded['train'][0])}\n"
        f"{census['data/train/plans']:,} plans for {census['data/train/problems']:,} distinct problems"
        f"{f', after {census[key]:,} were excluded' if (key := 'data/train/excluded') in census else ''}. "
        f"States covered: {', '.join(covered) or 'not counted'}.\n{_recurrence(census)}"
    )


def report_attempts(attempts: Sequence[Attempt], results: dict[str, float]) -> Findings:
    """Return the tables of the plans' scores, and some of the plans."""
    parts = {
        match[1]: _name(match[1]) for key in results if (match := re.fullmatch(r"(test(/ood)?(/size_\d+)?)/n", key))
    }

    def table(title: str, columns: dict[str, str], note: str) -> Table:
        rows = [
            [name, f"{results[f'{part}/n']:.0f}", *(with_interval(results, f"{part}/{key}") for key in columns)]
            for part, name in parts.items()
        ]
        return Table(title, ["problems", "n", *columns.values()], rows, note)

    plans = table(
        "Greedy plans",
        {
            "valid": "valid",
            "optimal": "optimal",
            "control/random_walk": "random walk",
            "optimal_unknown": "optimum unknown",
        }
        | {f"failure/{kind}": kind.replace("_", " ") for kind in FAILURES},
        "Shares of all problems, with 95% intervals. A valid plan runs and ends in the goal. The control is a random "
        f"walk with a simulator, which need only pass through it. {_recurrence(results)} {_unsolved(attempts)}",
    )
    ranking = table(
        "Ranking valid actions above invalid ones",
        {"rank/strict": "all above all", "rank/control/strict": "by chance", "rank/auroc": "AUROC"},
        "After a partial plan, by each action's log-probability. Chance for AUROC is 0.5.",
    )
    lengths = table(
        "Lengths of the valid plans",
        {"length_ratio": "all", "length_ratio/optimum": "over the optimum", "length_ratio/lama": "over LAMA's"},
        "The mean of a plan's length, or cost, over the optimum. LAMA's first plan stands in where that is unknown.",
    )
    samples = next((value for key, value in results.items() if key.endswith("best_of_n/samples")), None)
    best_of_n = {"best_of_n/valid": f"best of {samples:.0f}"} if samples else {}
    sampled = table(
        "Plans, with sampling and a simulator",
        {"valid": "greedy"} | best_of_n,
        "The share of problems with a valid plan. The simulator picks it, so this is not the model's score alone.",
    )
    summary = table(
        "Plans",
        {"valid": "valid", "optimal": "optimal", "length_ratio": "length"}
        | best_of_n
        | {"rank/strict": "strict", "rank/auroc": "AUROC"},
        "",
    )
    brief = [[*row[:2], row[2].replace("\n", " "), *(cell.split("\n")[0] for cell in row[3:])] for row in summary.rows]
    probes = [
        table
        for part, title in PARTS.items()
        for table in tabulate_probes(results, f"{part}/probes", f"Probes: {title.lower()}")
    ]
    sections = [plans, lengths, *([sampled] if samples else []), ranking, *probes, _samples(attempts)]
    return Findings(Table(summary.title, summary.columns, brief), sections, list(map(_record, attempts)), results)


def report_plans(attempts: Sequence[Attempt], samples: int) -> Findings:
    """Return the table of how many problems have a valid plan, out of up to `samples` for each."""
    greedy = sum(attempt.outcome == "valid" for attempt in attempts)
    solved = sum(attempt.best is not None for attempt in attempts)
    counts = {"the greedy one": greedy, "a sample": solved - greedy, f"none of {samples}": len(attempts) - solved}
    rows = [[source, str(count)] for source, count in counts.items() if count]
    summary = Table("Valid plans, written to plans/", ["plan", "problems"], rows)
    results = {
        "predict/n": len(attempts),
        "predict/valid": greedy / len(attempts),
        "predict/best_of_n/valid": solved / len(attempts),
        "predict/best_of_n/samples": samples,
    }
    return Findings(summary, [summary, _samples(attempts)], list(map(_record, attempts)), results)


def _name(part: str) -> str:
    return part.replace("test/ood", "ood").replace("/size_", ", size ")


def _recurrence(metrics: dict[str, float]) -> str:
    if "data/test/problems" not in metrics:
        return ""
    recur = metrics["data/test/recur_up_to_renaming"]
    total = metrics["data/test/problems"]
    return f"{recur} of the {total} test problems recur in training up to renaming."


def _unsolved(attempts: Sequence[Attempt]) -> str:
    causes = [attempt.unsolved for attempt in attempts if attempt.unsolved]
    return f"{len(causes)} valid plans do not count as optimal, for want of an optimum: {causes[0]}." if causes else ""


def _samples(attempts: Sequence[Attempt]) -> Table:
    rows = [
        [
            write_prompt(sampled.problem).removesuffix("plan:\n"),
            sampled.reply.text[:600],
            f"{sampled.outcome}\n{sampled.fault}",
        ]
        for sampled in random.Random(0).sample(list(attempts), min(SAMPLES, len(attempts)))
    ]
    return Table("A random sample of plans", ["problem", "plan", "verdict"], rows, "All are in predictions.jsonl.")


def _record(attempt: Attempt) -> dict[str, Any]:
    record: dict[str, Any] = {
        "set": attempt.part,
        "problem": attempt.problem.name,
        "prompt": write_prompt(attempt.problem),
        "prediction": attempt.reply.text,
        "outcome": attempt.outcome,
        "reason": attempt.verdict.reason,
        "length": len(attempt.steps),
        "optimal_length": None if attempt.optimal_plan is None else len(attempt.optimal_plan),
    }
    if attempt.lama_plan:
        record["lama_length"] = len(attempt.lama_plan)
    if attempt.problem.given_names:
        record["names"] = attempt.problem.given_names
    if attempt.samples:
        record["valid_sample"] = attempt.best.reply.text if attempt.best else None
    if attempt.problem.has_costs:
        costs = {"cost": attempt.cost, "optimal_cost": attempt.optimal_cost}
        record |= {name: None if cost is None else float(cost) for name, cost in costs.items()}
    return record
