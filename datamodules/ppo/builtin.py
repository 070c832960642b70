"""A small synthetic task: everyday mishaps, to be replied to in a sentence. The phrases are model-written."""

import random

from datamodules.splits import Split
from datamodules.text import Conversation

_MISHAPS: dict[Split, tuple[str, ...]] = {
    "train": (
        "my train was late", "my phone died", "the soup burned", "it rained on our picnic", "I lost my keys",
        "my laptop crashed", "the lift broke down", "I missed the bus", "my bike got a flat tyre", "the power went out",
        "my flight was cancelled", "the cake collapsed", "I spilled my coffee", "our team lost", "the tap leaked",
        "my parcel went missing", "the printer jammed", "I overslept", "my shoes got soaked", "the milk went sour",
        "the shop was closed", "my plant wilted", "I failed a quiz", "the heating stopped",
    ),
    "val": (
        "my umbrella broke", "the car would not start", "I forgot my lunch", "the concert was called off",
        "my shirt shrank", "the internet went down", "I dropped a plate", "the roof dripped",
    ),
    "test": (
        "my watch stopped", "the fridge broke", "I took the wrong road", "the ferry was delayed",
        "my jacket tore", "the toast burned", "I locked myself out", "the tent blew over",
    ),
}  # fmt: skip
_TIMES = ("Today", "Yesterday", "This morning", "Last night", "On Monday", "Last week", "An hour ago", "On Friday")
_REQUESTS = (
    "Describe my day in one short sentence.",
    "Sum that up in a few words.",
    "Write one short sentence about it.",
    "Comment on that in one short sentence.",
)


def generate_prompts(split: Split, count: int, seed: int) -> list[Conversation]:
    """Generate prompts. No mishap occurs in two splits, and each comes up as often as any other."""
    rng = random.Random(f"{seed}/{split}")
    mishaps = _MISHAPS[split]
    prompts = []
    for index in range(count):
        text = f"{rng.choice(_TIMES)} {mishaps[index % len(mishaps)]}. {rng.choice(_REQUESTS)}"
        prompts.append(Conversation(f"built-in {split} row {index + 1}", [{"role": "user", "content": text}], ()))
    return prompts
