"""A small synthetic task with a checkable answer: find one of three numbers. The phrases are model-written."""

import random

from datamodules.splits import Split
from datamodules.text import Conversation

OWNERS = 3  # in a text, so that a guess among its numbers is right one time in three
_NAMES: dict[Split, tuple[str, ...]] = {
    "train": ("Ada", "Ben", "Chen", "Dara", "Emil", "Fay", "Gus", "Hana", "Ivan", "June", "Kit", "Lena"),
    "val": ("Max", "Nina", "Omar", "Pia", "Ravi", "Sam"),
    "test": ("Tom", "Uma", "Vera", "Will", "Yara", "Zoe"),
}
_THINGS: dict[Split, tuple[str, ...]] = {
    "train": ("apples", "books", "coins", "pens", "shells", "stamps", "cards", "eggs"),
    "val": ("plums", "keys", "marbles"),
    "test": ("beads", "socks", "nuts"),
}


def generate_questions(split: Split, count: int, seed: int) -> list[tuple[Conversation, int]]:
    """Generate questions, each with its answer. No name and no kind of thing occurs in two splits."""
    rng = random.Random(f"{seed}/{split}")
    questions = []
    for number in range(1, count + 1):
        owned = dict(zip(rng.sample(_NAMES[split], OWNERS), rng.sample(range(2, 10), OWNERS), strict=True))
        things = rng.choice(_THINGS[split])
        asked = rng.choice(list(owned))
        facts = " ".join(f"{name} has {amount} {things}." for name, amount in owned.items())
        text = f"{facts} How many {things} does {asked} have? Answer in one short sentence."
        prompt = Conversation(f"built-in {split} row {number}", [{"role": "user", "content": text}], ())
        questions.append((prompt, owned[asked]))
    return questions
