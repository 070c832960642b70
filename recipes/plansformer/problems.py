"""The subcommands that need no model: optimal plans, and data sets for other trainers."""

from collections.abc import Sequence
from typing import Any

from datamodules import InputError
from datamodules.planning.curriculum import Curriculum
from datamodules.planning.formulas import bind, to_pddl
from datamodules.planning.problem import Plan, Problem
from datamodules.planning.text import StateCoT, write_plan, write_prompt
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.runs import Run
from recipes.runtime.terminal import say

AT_ONCE = 20


def solve(run: Run, data: Curriculum) -> None:
    """Write an optimal plan for each problem of a folder, or for a generator's test problems.

    Args:
        data: The problems.
    """
    problems = [
        problem for problem_set in (data.folder_sets if data.path else data.tests).values() for problem in problem_set
    ]
    run.begin(digests=data.files.digests, lead=f"Data: {data.describe()}.")
    folder = run.folder
    plans = dict[str, Plan]()
    failures = dict[str, str]()
    for start in range(0, len(problems), AT_ONCE):
        batch = problems[start : start + AT_ONCE]
        for problem, solution in zip(batch, data.solver.solve(batch), strict=True):
            if solution.plan is None:
                failures[problem.name] = solution.failure
                say(f"{problem.name}: {solution.failure}.")
            else:
                plans[problem.name] = solution.plan
                save_plan(folder, problem, solution.plan)
    folder.write_json(
        "results.json", {"solve/n": len(problems), "solve/solved": len(plans), "solve/failed": len(failures)}
    )
    print(f"Solved {len(plans)} of {len(problems)} problems. Plans: {folder.path / 'plans'}")
    if failures:
        folder.write_json("failures.json", failures)
        raise InputError(f"{len(failures)} problems have no plan. The causes are in {folder.path / 'failures.json'}.")


def data(run: Run, data: Curriculum) -> None:
    """Write train.jsonl, val.jsonl, test.jsonl and ood.jsonl, with a prompt and a completion in each row.

    Args:
        data: The problems and the kind of plans. Those of the tests are optimal, and null if none was found.
    """
    sets: dict[str, Sequence[tuple[Problem, Plan | None]]] = {"train": data.training, "val": data.validation}
    for name, problems in data.tests.items():
        solutions = data.solver.solve(problems)
        sets[name] = [(problem, solution.plan) for problem, solution in zip(problems, solutions, strict=True)]
        if failures := [solution.failure for solution in solutions if solution.failure]:
            say(f"{len(failures)} {name} problems have no completion. The first: {failures[0]}.")
    run.begin(digests=data.files.digests, lead=f"Data: {data.describe()}.")
    folder = run.folder
    for name, lessons in sets.items():
        rows = (as_row(problem, plan, data.state_cot or False) for problem, plan in lessons)
        folder.write_rows(f"{name}.jsonl", rows)
    folder.write_json("results.json", data.census())
    print(f"Wrote {', '.join(f'{len(problems):,} {name}' for name, problems in sets.items())} rows to {folder.path}")


def save_plan(folder: RunFolder, problem: Problem, plan: Plan) -> None:
    """Write a problem's plan to a file in `plans/`, an action a line, under the names of the problem's own file."""
    lines = [f"{to_pddl(step)}\n" for step in bind(plan, problem.given_names)]
    RunFolder(folder.path / "plans").write_text(f"{problem.name}.plan", "".join(lines))


def as_row(problem: Problem, plan: Plan | None, state_cot: StateCoT = False) -> dict[str, Any]:
    """Return a problem and its plan as a prompt and a completion, with its file's names for any canonical ones."""
    completion = None if plan is None else write_plan(problem, plan, state_cot)
    row: dict[str, Any] = {"prompt": write_prompt(problem), "completion": completion}
    if problem.given_names:
        row["names"] = problem.given_names
    return row
