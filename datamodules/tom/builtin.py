"""Synthetic negotiation and persuasion dialogues, with exact labels and with false beliefs.

In each, both speakers state a wish, the first says where or when to meet, and the second accepts, refuses or waits.
Two places or days are always named, in the same phrases. Which one the listener believes depends only on the order of
the turns and on what was said aside, so counting words cannot tell.
"""

import random
from collections.abc import Iterable, Iterator
from itertools import permutations, product
from typing import TypeVar

from datamodules.splits import Split
from datamodules.tom.builtin_wording import (
    ASIDE,
    LEAVES,
    MOVE_QUESTION,
    NEGOTIATION,
    PERSUASION,
    RETURNS,
    SMALL_TALK,
    WISH_QUESTION,
    Setting,
    Wording,
)
from datamodules.tom.scene import NAMES, Question, Scene

T = TypeVar("T")


def generate_scenes(split: Split, count: int, seed: int) -> list[Scene]:
    """Generate `count` dialogues in the split's own wording, half in each setting and half with a false belief."""
    writers = [_Writer(setting, split, seed) for setting in (NEGOTIATION, PERSUASION)]
    return [writers[number % 2].scene(f"{split}-{number}") for number in range(count)]


def _ask(
    forms: tuple[str, str],
    who: str,
    right: str,
    options: Iterable[str],
    kind: str,
    role: str,
    false: bool | None = None,
) -> Question:
    question, answer = forms
    choices = tuple(answer.format(who, option) for option in options)
    return Question(question.format(who), answer.format(who, right), choices, kind, role, false)


class _Writer:
    def __init__(self, setting: Setting, split: Split, seed: int) -> None:
        self.setting = setting
        self.split = split
        self.random = random.Random(f"{seed}/{split}/{setting.roles[0]}")
        self.casts = self._deck(permutations(NAMES))
        self.wishes = self._deck(permutations(setting.wishes, 2))
        self.moves = self._deck(setting.moves)
        self.episodes = self._deck(product((self._absence, self._aside), (True, False), permutations(setting.facts, 2)))

    def scene(self, name: str) -> Scene:
        setting = self.setting
        cast = next(self.casts)
        wishes = next(self.wishes)
        move = next(self.moves)
        episode, false_belief, facts = next(self.episodes)
        speaker, listener = cast
        truth, other = facts

        opening = [
            f"{who}: {self._say(wording, wish)}"
            for who, wording, wish in zip(cast, setting.wish_wording, wishes, strict=True)
        ]
        self.random.shuffle(opening)
        true_claim, other_claim = (self._say(setting.fact_wording, fact) for fact in facts)
        middle = episode(speaker, listener, true_claim, other_claim, false_belief)
        turns = (*opening, *middle, f"{listener}: {self._say(setting.moves[move])}")

        named = sorted(facts)
        believed = other if false_belief else truth
        questions = (
            *(
                _ask(WISH_QUESTION, who, wish, setting.wishes, "desire", role)
                for who, wish, role in zip(cast, wishes, setting.roles, strict=True)
            ),
            _ask(setting.fact_question, speaker, truth, named, "belief", setting.roles[0]),
            _ask(setting.fact_question, listener, believed, named, "belief", setting.roles[1], false_belief),
            _ask(MOVE_QUESTION, listener, move, setting.moves, "intention", setting.roles[1]),
        )
        return Scene(
            name, turns, questions, f"built-in dialogue {name}", "persuade" if setting is PERSUASION else "negotiate"
        )

    def _absence(self, speaker: str, listener: str, truth: str, outdated: str, missed: bool) -> list[str]:
        """Return the turns in which the plan changes, while the listener is away or present."""
        leaves = f"{listener}: {self._say(LEAVES)}"
        returns = f"{listener}: {self._say(RETURNS)}"
        turns = [f"{speaker}: {outdated}", leaves, returns]
        turns.insert(2 if missed else self.random.choice((1, 3)), f"{speaker}: {truth}")
        return turns

    def _aside(self, speaker: str, listener: str, truth: str, lie: str, misled: bool) -> list[str]:
        """Return the turns in which the speaker lies, and then corrects it aloud or tells the truth only aside."""
        aside = self._say(ASIDE)
        small_talk = self._say(SMALL_TALK)
        lines = self.random.sample([lie, f"{aside} {truth}"], 2) if misled else [lie, truth]
        lines.insert(self.random.randrange(3), small_talk if misled else f"{aside} {small_talk}")
        return [f"{speaker}: {line}" for line in lines]

    def _say(self, wording: Wording, subject: str = "") -> str:
        return self.random.choice(wording[self.split]).format(subject)

    def _deck(self, cards: Iterable[T]) -> Iterator[T]:
        """Yield every card once before any comes again, which keeps the answers balanced."""
        deck = list(cards)
        while True:
            self.random.shuffle(deck)
            yield from deck
