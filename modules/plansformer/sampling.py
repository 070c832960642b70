"""A trained planner's plans, written outside a trainer."""

from collections.abc import Sequence
from typing import cast

from datamodules.planning.lessons import Lesson
from datamodules.planning.problem import Plan, Problem
from datamodules.planning.text import write_prompt
from modules.backbone.subject import Subject
from modules.plansformer.scoring import Attempt


def attempt_problems(
    planner: Subject, problems: Sequence[tuple[str, Problem]], limit: int, seeds: Sequence[str] | None = None
) -> list[Attempt]:
    """Write a plan for each problem, which comes after its set's name. With `seeds` they are sampled."""
    texts = [write_prompt(problem) for _, problem in problems]
    prompts = [tokens.ids for tokens in planner.chat.tokenize(texts, add_special_tokens=True)]
    replies = planner.write(prompts, limit, seeds=seeds)
    return [Attempt(part, problem, reply) for (part, problem), reply in zip(problems, replies, strict=True)]


def sample_valid_plans(
    planner: Subject, problems: Sequence[Problem], samples: int, limit: int, seed: str
) -> list[Lesson]:
    """Sample `samples` plans for each problem, and return the valid ones."""
    repeated = [("train", problem) for problem in problems for _ in range(samples)]
    attempts = attempt_problems(planner, repeated, limit, [f"{seed}/{number}" for number in range(len(repeated))])
    valid = [attempt for attempt in attempts if attempt.outcome == "valid"]
    return [Lesson(attempt.problem, cast(Plan, tuple(attempt.steps))) for attempt in valid]
