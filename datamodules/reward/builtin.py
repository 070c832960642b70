"""A small synthetic task: of two JSON forms of a request for a table, prefer the one without a mistake."""

import json
import random

from datamodules.sft.builtin import generate_examples
from datamodules.splits import Split
from datamodules.text.pairs import Preference


def generate_preferences(split: Split, count: int, seed: int) -> list[Preference]:
    """Generate pairs whose rejected reply has another request's name or day.

    So neither a reply's length nor its words tell which side it is.
    """
    rng = random.Random(f"{seed}/{split}")
    examples = generate_examples(split, count + 16, seed)  # the spare ones make sure that a wrong value exists
    forms = [json.loads(example.completion or "") for example in examples]
    pairs = []
    for example, form in zip(examples[:count], forms, strict=False):
        key = rng.choice(("name", "day"))
        wrong = rng.choice([other[key] for other in forms if other[key] != form[key]])
        pairs.append(Preference(example, example.with_reply(json.dumps(form | {key: wrong}))))
    return pairs
