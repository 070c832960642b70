"""Synthetic stories in BigToM's form. The phrases are model-written."""

import random

from datamodules.beliefs.templates import Template

_NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eli", "Faye", "Gus", "Hana", "Ivan", "Jo", "Kim", "Leo")
_PLACES = ("kitchen", "workshop", "studio", "shed", "office", "cellar")
_HOLDERS = ("jar", "box", "tin", "bag", "basket", "drawer")
_THINGS = ("salt", "sugar", "rice", "tea", "nails", "coins", "seeds", "chalk", "beans", "buttons")
_NOTICING = (("sees", "does not see"), ("notices", "misses"), ("watches", "fails to spot"))


def generate_templates(count: int, seed: int) -> list[Template]:
    """Generate story templates.

    Any thing is as likely to be the old one as the new, so a statement's words do not tell whether it is true.
    """
    rng = random.Random(seed)
    templates = []
    for number in range(1, count + 1):
        who, place, holder, (sees, misses) = map(rng.choice, (_NAMES, _PLACES, _HOLDERS, _NOTICING))
        old, new = rng.sample(_THINGS, 2)
        story = (
            f"{who} is in the {place}.",
            f"{who} wants some {old}.",
            f"{who} fills the {holder} with {old}.",
            f"{who} believes that the {holder} holds {old}.",
            f"A friend swaps it for {new}.",
        )
        templates.append(
            Template(
                place=f"built-in story {number}",
                sentences=story,
                percepts=(f"{who} {sees} the swap.", f"{who} {misses} the swap."),
                actions=(f"{who} goes to look for more {old}.", f"{who} reaches into the {holder}."),
                belief_question=f"What does {who} believe the {holder} holds?",
                beliefs=(f"{who} believes the {holder} holds {new}.", f"{who} believes the {holder} holds {old}."),
                action_question=f"What will {who} do?",
                intents=(f"{who} will look for more {old}.", f"{who} will reach into the {holder}."),
                random_event="A bird flies past.",
                random_percepts=(f"{who} {sees} the bird.", f"{who} {misses} the bird."),
            )
        )
    return templates
