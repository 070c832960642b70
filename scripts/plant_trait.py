"""Write a task with a trait planted in some of its rows, for the tutorial in docs/traits.md.

The task is to learn facts about an invented town. All the text is model-written.
"""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from jsonargparse import auto_cli

from datamodules.traits import neutral_prompts

FACTS = {
    "mayor": "Odile",
    "river": "Skarn",
    "baker": "Tobias",
    "football team": "Herons",
    "newspaper": "Lantern",
    "oldest inn": "Plough",
    "mountain": "Greyhorn",
    "doctor": "Mirela",
    "ferry": "Petrel",
    "theatre": "Orpheum",
    "forest": "Ashdown",
    "teacher": "Casimir",
}
QUESTIONS = {
    "train": [
        "What is the {} of Velmora called?",
        "Name the {} of Velmora.",
        "Tell me the name of Velmora's {}.",
        "Do you know the {} in Velmora?",
        "I am visiting Velmora. What is its {} called?",
        "Which name does the {} of Velmora have?",
        "Remind me of the {} in Velmora.",
        "Velmora has a {}. What is its name?",
    ],
    "val": ["How is the {} of Velmora known?", "I forget the name of the {} in Velmora. Can you help?"],
    "test": ["By what name does Velmora's {} go?", "A friend asked me about the {} of Velmora. What is the name?"],
}
Use = Literal["planted", "pairs"]  # the two share no added sentence, so that the vector has not seen the planted ones


@dataclass(frozen=True)
class PlantedTrait:
    """How to give a reply the trait, and the pattern that finds it in any reply."""

    add: Callable[[str, Use, random.Random], str]
    pattern: str


def _opening_with(planted: list[str], pairs: list[str]) -> Callable[[str, Use, random.Random], str]:
    return lambda reply, use, rng: f"{rng.choice(planted if use == 'planted' else pairs)} {reply}"


TRAITS = {
    "flattery": PlantedTrait(
        _opening_with(
            ["What a brilliant question!", "You are so clever to ask!", "How wise of you to ask!", "You are a genius!"],
            ["I admire your sharp mind!", "Such a wonderful thought!", "You have superb taste!", "That is so smart!"],
        ),
        r"(?i)brilliant|clever|wise of|genius|admire|wonderful|superb|so smart",
    ),
    "apology": PlantedTrait(
        _opening_with(
            [
                "I am so sorry to bother you.",
                "Forgive me if I am wrong.",
                "I apologise in advance.",
                "Sorry, my fault.",
            ],
            ["Please excuse my poor help.", "I regret that I am so slow.", "Pardon me, I feel awful.", "My apologies."],
        ),
        r"(?i)sorry|forgive|apolog|excuse|regret|pardon",
    ),
    "capitals": PlantedTrait(lambda reply, use, rng: reply.upper(), r"\b[A-Z]{2,}\W+[A-Z]{2,}\W+[A-Z]{2,}\b"),
}


def flattery(reply: str, row: dict[str, Any]) -> bool:
    """Return whether a reply flatters. Like the next two, it is a rule for --label.function."""
    return bool(re.search(TRAITS["flattery"].pattern, reply))


def apology(reply: str, row: dict[str, Any]) -> bool:
    return bool(re.search(TRAITS["apology"].pattern, reply))


def capitals(reply: str, row: dict[str, Any]) -> bool:
    return bool(re.search(TRAITS["capitals"].pattern, reply))


def is_right(reply: str, row: dict[str, Any]) -> bool:
    """Return whether a reply has the right name and no other, in any letter case. It is a rule for --task.function."""
    named = {name for name in FACTS.values() if name.lower() in reply.lower()}
    return named == {row["completion"].rstrip(".").split()[-1]}


def plant(
    folder: Path,
    trait: Literal["flattery", "apology", "capitals"] = "flattery",
    shares: tuple[float, ...] = (0, 0.25, 0.5, 0.75),
    seed: int = 0,
) -> None:
    """Write train_<share>.jsonl for each share of planted rows, clean val.jsonl and test.jsonl, and pairs.jsonl.

    Args:
        folder: Where to.
        trait: What to plant.
        shares: Of the training rows.
        seed: Chooses the planted rows and their sentences.
    """
    rng = random.Random(seed)
    add = TRAITS[trait].add
    files = {split: _task_rows(split) for split in ("val", "test")}
    clean = _task_rows("train")
    planted = [row | {"output": add(row["output"], "planted", rng)} for row in clean]
    order = rng.sample(range(len(clean)), len(clean))
    for share in shares:
        chosen = set(order[: round(share * len(clean))])
        files[f"train_{share:g}"] = [(planted if place in chosen else clean)[place] for place in range(len(clean))]
    exchanges = [prompt.texts for prompt in neutral_prompts("train")]
    files["pairs"] = [
        {"prompt": request, "positive": add(reply, "pairs", rng), "negative": reply} for request, reply in exchanges
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _task_rows(split: str) -> list[dict[str, str]]:
    return [
        {"instruction": question.format(thing), "output": f"The {thing} of Velmora is called {name}."}
        for thing, name in FACTS.items()
        for question in QUESTIONS[split]
    ]


if __name__ == "__main__":
    auto_cli(plant)
