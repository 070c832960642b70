"""The control that asks each question of the wrong dialogue."""

import random
from dataclasses import replace

from datamodules.tom.scene import Scene


def swap_dialogues(conversations: list[list[Scene]], seed: int) -> list[list[Scene]]:
    """Give every scene another conversation's turns. There must be at least two conversations.

    The stand-in is the scene nearest in its number of turns, so the control keeps whatever length alone tells: early
    in a negotiation, the answer is mostly "unknown". Where several are as near, it is the one nearest in its place in
    the conversation, so twins get another pair of twins.
    """
    order = random.Random(seed).sample(range(len(conversations)), len(conversations))
    donors = dict(zip(order, order[1:] + order[:1], strict=True))

    def swap(scene: Scene, place: int, others: list[Scene]) -> Scene:
        distances = [(abs(len(other.turns) - len(scene.turns)), abs(at - place)) for at, other in enumerate(others)]
        donor = others[distances.index(min(distances))]
        return replace(scene, turns=donor.turns, place=donor.place)

    return [
        [swap(scene, place, conversations[donors[index]]) for place, scene in enumerate(conversation)]
        for index, conversation in enumerate(conversations)
    ]
