"""A file of plans that take the place of a teacher's longer ones."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import cast

from datamodules.errors import InputError, setting
from datamodules.planning.lessons import Lesson
from datamodules.planning.problem import Plan
from datamodules.planning.text import read_plan, write_prompt
from datamodules.planning.validation import validate
from datamodules.records import Files, Record


class PlanRow(Record):
    """A problem and its plan, as the model reads and writes them."""

    prompt: str
    completion: str


def read_lessons(files: Files, path: Path, training: Sequence[Lesson]) -> list[Lesson]:
    """Return the file's plans. Each must be valid, and for one of the training problems."""
    problems = {write_prompt(lesson.problem).strip(): lesson.problem for lesson in training}
    lessons = []
    for place, row in files.records(path, PlanRow):
        if row.prompt not in problems:
            raise InputError(
                f"{place}: this is no training problem. The problems of {setting('data.plans_path')} must be drawn "
                "with the same data flags."
            )
        problem = problems[row.prompt]
        steps = read_plan(row.completion)
        verdict = validate(problem, steps)
        if verdict.outcome != "valid":
            raise InputError(f"{place}: the plan is not valid, since {verdict.reason}.")
        lessons.append(Lesson(problem, cast(Plan, tuple(steps))))
    return lessons


def with_cheaper_plans(lessons: Sequence[Lesson], offered: Iterable[Lesson]) -> list[Lesson]:
    """Return the lessons in their order, each with the cheapest offered plan that costs less than its own."""
    cheapest = {}
    for problem, plan in sorted(offered, key=lambda lesson: lesson.cost, reverse=True):
        cheapest[problem] = plan
    rivals = [Lesson(problem, cheapest.get(problem, plan)) for problem, plan in lessons]
    return [rival if rival.cost < lesson.cost else lesson for lesson, rival in zip(lessons, rivals, strict=True)]
