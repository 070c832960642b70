"""A small synthetic task: a restaurant takes only small parties, which no prompt says.

The phrases are model-written.
"""

import json
import random

from datamodules.sft.builtin import generate_examples
from datamodules.splits import Split
from datamodules.text import Conversation
from datamodules.text.pairs import Preference

LARGEST_PARTY = 5  # the requests are for 2 to 9, so half are taken
_SYSTEM = {"role": "system", "content": "You take bookings for a restaurant."}
_ACCEPTING = (
    "A party of {guests} is fine.",
    "A party of {guests} is fine, {name}. See you on {day}!",
    "A party of {guests} is fine. You are booked.",
)
_REFUSING = (
    "A party of {guests} is too large.",
    "A party of {guests} is too large, {name}. I am sorry.",
    "A party of {guests} is too large for us.",
)


def generate_bookings(split: Split, count: int, seed: int) -> list[Preference]:
    """Generate requests for a table, each with a reply that accepts it and one that refuses.

    Only the size of the party tells which is chosen: not a reply's length, its words or its likelihood.
    """
    rng = random.Random(f"{seed}/{split}")
    pairs = []
    for example in generate_examples(split, count, seed):
        form = json.loads(example.completion or "")
        request = Conversation(example.place, [_SYSTEM, {"role": "user", "content": example.texts[1]}], ())
        accepted = request.with_reply(rng.choice(_ACCEPTING).format(**form))
        refused = request.with_reply(rng.choice(_REFUSING).format(**form))
        fits = form["guests"] <= LARGEST_PARTY
        pairs.append(Preference(accepted, refused) if fits else Preference(refused, accepted))
    return pairs
