"""A small synthetic task: requests for a table, to be rewritten as JSON. The phrases are model-written."""

import json
import random

from datamodules.splits import Split
from datamodules.text.example import Conversation, Example

SYSTEM = "Rewrite the request as JSON with the keys name, guests, day and hour (0 to 23)."
_NAMES = ("Ada", "Bo", "Chen", "Dara", "Emil", "Fay", "Gus", "Hana", "Ivo", "Jun", "Kit", "Lena", "Mo", "Nia", "Omar")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_COUNTS = ("two", "three", "four", "five", "six", "seven", "eight", "nine")
_WORDING: dict[Split, tuple[str, ...]] = {
    "train": (
        "A table for {guests} on {day} at {hour}, please. The name is {name}.",
        "This is {name}. Can you seat {guests} of us at {hour} on {day}?",
        "On {day} we will be {guests}. Put it under {name}, for {hour}.",
        "{name} here. Is {hour} free on {day}? We are a party of {guests}.",
        "Book {hour} this {day} for {guests} people. Ask for {name}.",
        "I am {name}, and I would like {guests} seats next {day}, around {hour}.",
    ),
    "val": (
        "Could {guests} guests come at {hour} on {day}? Write down {name}.",
        "Hello from {name}: {day}, {hour}, room for {guests} if you have it.",
    ),
    "test": (
        "At {hour} on {day}, {name} would like to bring a group of {guests}.",
        "We need {guests} chairs on {day}. We arrive at {hour}. Thanks, {name}.",
    ),
}


def generate_examples(split: Split, count: int, seed: int) -> list[Example]:
    """Generate requests, each with its JSON form as the reply. No wording of a request occurs in two splits."""
    rng = random.Random(f"{seed}/{split}")
    examples: list[Example] = []
    for number in range(1, count + 1):
        name = rng.choice(_NAMES)
        day = rng.choice(_DAYS)
        guests = rng.randint(2, 9)
        hour = rng.randint(1, 9)
        request = rng.choice(_WORDING[split]).format(name=name, day=day, guests=_COUNTS[guests - 2], hour=f"{hour} pm")
        reply = json.dumps({"name": name, "guests": guests, "day": day, "hour": hour + 12})
        turns = {"system": SYSTEM, "user": request, "assistant": reply}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        examples.append(Conversation(f"built-in {split} row {number}", messages, replies=(2,)))
    return examples
