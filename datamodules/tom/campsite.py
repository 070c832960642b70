"""Turns and questions for the campsite negotiations, which CaSiNo and NegotiationToM both label."""

from collections.abc import Iterable

from datamodules.tom.scene import NAMES, Question

AGENTS = ("agent_1", "agent_2")
ITEMS = ("food", "water", "firewood")
LEVELS = ("high", "medium", "low")


def write_turn(agent: int, text: str) -> str:
    return f"{NAMES[agent]}: {' '.join(text.split())}"


def ask_desire(agent: int, ranking: Iterable[str]) -> Question:
    """The answer names the items from high to low priority, so it is right only with all three slots right."""
    return Question(f"{NAMES[agent]} needs what?", " ".join(ranking), kind="desire", agent=AGENTS[agent])


def ask_belief(agent: int, ranking: Iterable[str]) -> Question:
    text = f"{NAMES[agent]} thinks {NAMES[1 - agent]} needs what?"
    return Question(text, " ".join(ranking), kind="belief", agent=AGENTS[agent])


def ask_intention(agent: int, labels: Iterable[str], *, latest: bool = True) -> Question:
    """About the agent's latest turn, or their one before. The answer names every label, in alphabetical order."""
    text = f"{NAMES[agent]} {'intends' if latest else 'earlier intended'} what?"
    return Question(text, " ".join(sorted(set(labels))), kind="intention", agent=AGENTS[agent])
