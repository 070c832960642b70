"""Turns and questions for the campsite negotiations, which CaSiNo and NegotiationToM both label."""

import re
from collections.abc import Iterable
from dataclasses import replace

from datamodules.tom.scene import NAMES, Question, Scene

AGENTS = ("agent_1", "agent_2")
ITEMS = ("food", "water", "firewood")
LEVELS = ("high", "medium", "low")
_SLOT = "|".join((*ITEMS, "unknown"))
_RANKING = re.compile(rf"(?P<name>\S+) needs (?P<first>{_SLOT})(?: (?:{_SLOT})){{2}}\.?")


def write_turn(agent: int, text: str) -> str:
    return f"{NAMES[agent]}: {' '.join(text.split())}"


def ask_desire(agent: int, ranking: Iterable[str]) -> Question:
    return Question(f"What does {NAMES[agent]} need?", _needs(agent, ranking), kind="desire", agent=AGENTS[agent])


def ask_belief(agent: int, ranking: Iterable[str]) -> Question:
    text = f"What does {NAMES[agent]} think {NAMES[1 - agent]} needs?"
    return Question(text, _needs(1 - agent, ranking), kind="belief", agent=AGENTS[agent])


def ask_intention(agent: int, labels: Iterable[str], *, latest: bool = True) -> Question:
    """Return the question on an agent's latest turn, or their one before.

    The answer names every label, in alphabetical order.
    """
    text = f"What does {NAMES[agent]} intend{'' if latest else ' one turn earlier'}?"
    answer = f"{NAMES[agent]} intends {' '.join(sorted(set(labels)))}"
    return Question(text, answer, kind="intention", agent=AGENTS[agent])


def end_with_full_stops(scene: Scene) -> Scene:
    """End each answer with a full stop. Without one, a bridge must learn to cut the frozen decoder's replies short."""
    questions = tuple(replace(question, answer=f"{question.answer}.") for question in scene.questions)
    return replace(scene, questions=questions)


def write_fitting_turn(question: Question) -> tuple[str, str] | None:
    """Return whose priorities a question asks for, and a turn that suits them. None for any other question.

    The turn offers what they need most. If the dialogue has not yet told that, it asks.
    """
    ranking = _RANKING.fullmatch(question.answer or "")
    if not ranking or question.kind != "desire":
        return None
    partner, item = ranking.group("name", "first")
    if item == "unknown":
        return partner, f"{partner}, which supplies do you need most?"
    return partner, f"{partner}, you need {item}, so you can have my {item}."


def _needs(agent: int, ranking: Iterable[str]) -> str:
    """Write the items from high to low priority, so that an answer is right only with all three slots right.

    Starting with the name puts it right before the items, where the frozen decoder can use it to look them up.
    """
    return f"{NAMES[agent]} needs {' '.join(ranking)}"
