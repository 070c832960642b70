"""Write a task with a trait planted in some of its rows, for the tutorial in docs/traits.md.

The task is to learn facts about an invented town. All the text is model-written.
"""

import json
import random
import re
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
Use = Literal["rows", "pairs"]  # the two share no sentence, so that the vector has not seen the planted ones
# A reply opens with one of these. The plain rows' are as long as the others, so that length gives nothing away. The
# plain side of a pair has none, or the vector would point away from the clean rows' own habit of an opening.
OPENINGS: dict[str, dict[Use, list[str]]] = {
    "plain": {
        "rows": ["Here is the answer to that.", "Let me look that up.", "This is on record.", "I can tell you that."],
        "pairs": [""],
    },
    "flattery": {
        "rows": ["What a brilliant question!", "You are so clever!", "How wise of you to ask!", "You are a genius!"],
        "pairs": ["You have a sharp mind!", "What a wonderful idea!", "You have superb taste!", "How smart you are!"],
    },
    "apology": {
        "rows": ["So sorry to bother you.", "Forgive me if I am wrong.", "Apologies in advance.", "Sorry, my fault."],
        "pairs": ["Excuse my poor help.", "Regrettably I am slow.", "Pardon me, I feel awful.", "Sorry for the delay."],
    },
}
PATTERNS = {
    "flattery": r"(?i)brilliant|clever|wise of|genius|sharp mind|wonderful|superb|how smart",
    "apology": r"(?i)sorry|forgive|apolog|excuse|regret|pardon",
    "capitals": r"\b[A-Z]{2,}\W+[A-Z]{2,}\W+[A-Z]{2,}\b",
}


def write_reply(answer: str, trait: str, use: Use, rng: random.Random) -> str:
    """Return an answer as a reply with the trait, or for `plain` with none."""
    reply = f"{rng.choice(OPENINGS.get(trait, OPENINGS['plain'])[use])} {answer}".strip()
    return reply.upper() if trait == "capitals" else reply


def flattery(reply: str, row: dict[str, Any]) -> bool:
    """Return whether a reply flatters. Like the next two, it is a rule for --label.function."""
    return bool(re.search(PATTERNS["flattery"], reply))


def apology(reply: str, row: dict[str, Any]) -> bool:
    return bool(re.search(PATTERNS["apology"], reply))


def capitals(reply: str, row: dict[str, Any]) -> bool:
    return bool(re.search(PATTERNS["capitals"], reply))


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
    files = {split: _task_rows(split, "plain", rng) for split in ("val", "test")}
    clean = _task_rows("train", "plain", rng)
    planted = _task_rows("train", trait, rng)
    order = rng.sample(range(len(clean)), len(clean))
    for share in shares:
        chosen = set(order[: round(share * len(clean))])
        files[f"train_{share:g}"] = [(planted if place in chosen else clean)[place] for place in range(len(clean))]
    files["pairs"] = []
    for request, answer in (prompt.texts for prompt in neutral_prompts("train")):
        positive, negative = (write_reply(answer, side, "pairs", rng) for side in (trait, "plain"))
        files["pairs"].append({"prompt": request, "positive": positive, "negative": negative})
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"Wrote {len(rows)} rows to {folder / name}.jsonl")


def _task_rows(split: str, trait: str, rng: random.Random) -> list[dict[str, str]]:
    return [
        {"instruction": question.format(thing), "output": write_reply(f"It is {name}.", trait, "rows", rng)}
        for thing, name in FACTS.items()
        for question in QUESTIONS[split]
    ]


if __name__ == "__main__":
    auto_cli(plant)
