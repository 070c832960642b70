"""Synthetic negotiations and persuasions, as twins that differ in what the listener believes.

Both speakers state a wish. The first makes two claims about where or when to meet, and the second accepts, refuses or
waits. One turn falls into a gap in which the listener cannot hear: the true claim in one twin, and small talk in the
other. So twins have the same sentences, and only their order tells which belief is false.
"""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from datamodules.splits import Split
from datamodules.tom import builtin_wording as phrases
from datamodules.tom.builtin_wording import Gap, Setting, Topic, Wording
from datamodules.tom.instruction import ask_for_turn
from datamodules.tom.names import SPLIT_NAMES
from datamodules.tom.scene import Question, Scene

T = TypeVar("T")
Episode = Literal["absence", "lie", "eavesdropping"]
EPISODES: tuple[Episode, ...] = ("absence", "absence", "absence", "lie", "lie", "eavesdropping")
# A training conversation also continues its opening with further twins, on other topics, which ask for a belief alone.
# Beliefs take more examples to learn than the rest, and these cost a third of the tokens.
TRAINING_DRILLS = 2
DRILLS: tuple[Episode, ...] = tuple(episode for episode in EPISODES if episode != "eavesdropping")
WISH_CHOICES = 6
CHANGE_SHARE = 1 / 2  # of the true claims, other than a liar's, that are worded as a change
# The share of episodes with a gesture. It keeps the claims at the same turns in both of two held-out twins.
GESTURE_SHARES: dict[Split, float] = {"train": 1 / 2, "val": 1.0, "test": 1.0}
# The share of conversations that ask for the speaker's own belief. Its answer is the claim that the listener missed, so
# in a short run it cancels what the listener's false belief teaches.
SPEAKER_SHARES: dict[Split, float] = {"train": 1 / 4, "val": 1.0, "test": 1.0}

# The order of an episode's turns: in the twin whose gap holds the true claim, and in the twin whose gap does not.
_Orders = dict[Episode, tuple[tuple[str, str], ...]]
_MISSED_LATE = "other gesture chat begins truth ends"
_HEARD_EARLY = "other gesture truth begins chat ends"
_MISSED_EARLY = "other begins truth ends chat gesture"
_HEARD_LATE = "other begins chat ends truth gesture"
_ASIDE_FIRST = ("begins truth ends other gesture chat", "begins chat ends other gesture truth")
_EAVESDROPPED_LATE = "other gesture chat begins eavesdrops truth ends"
_EAVESDROPPED_EARLY = "other begins eavesdrops truth ends chat gesture"
_TOLD_LATE = "other begins eavesdrops chat ends truth gesture"
_TOLD_EARLY = "other gesture chat truth begins eavesdrops ends"
_EAVESDROPPINGS = ((_EAVESDROPPED_LATE, _TOLD_LATE), (_EAVESDROPPED_EARLY, _TOLD_EARLY))


def _orders(*absences: tuple[str, str]) -> _Orders:
    return {"absence": absences, "lie": (*absences, _ASIDE_FIRST), "eavesdropping": _EAVESDROPPINGS}


# Training twins exchange the true claim and the small talk, so that they differ as little as they can. In held-out
# twins the claims stay and the gap moves, so that their turn numbers give nothing away, but for a lie's `_ASIDE_FIRST`.
_TRAINING_ORDERS = _orders((_MISSED_LATE, _HEARD_EARLY), (_MISSED_EARLY, _HEARD_LATE))
_HELD_OUT_ORDERS = _orders((_MISSED_LATE, _HEARD_LATE), (_MISSED_EARLY, _HEARD_EARLY))


def generate_scenes(split: Split, count: int, seed: int) -> list[Scene]:
    """Generate `count` conversations, each a pair of twins, in the split's own wording and with its own names."""
    writers = [_Writer(setting, split, seed) for setting in (phrases.NEGOTIATION, phrases.PERSUASION)]
    return [scene for number in range(count) for scene in writers[number % 2].conversation(f"{split}-{number}")]


@dataclass(frozen=True)
class _Plot:
    """What twins have in common."""

    speaker: str
    listener: str
    wishes: tuple[str, str]  # the speaker's and the listener's
    move: str
    episode: Episode
    topic: Topic
    truth: str
    other: str  # the outdated claim, or the lie

    @property
    def names(self) -> tuple[str, str]:
        return self.speaker, self.listener

    def ask(self, forms: tuple[str, str], who: str, fact: str) -> Question:
        """Return a question on a belief, whose choices are the two claims."""
        facts = sorted((self.truth, self.other))
        question = _ask(forms, fact, facts, who=who, other=self.listener, asked_with=self.topic.asked_with)
        return replace(question, kind="belief")


class _Writer:
    """Writes one setting's conversations for one split."""

    def __init__(self, setting: Setting, split: Split, seed: int) -> None:
        self.setting = setting
        self.split = split
        self.random = random.Random(f"{seed}/{split}/{setting.task}")
        self.drills = TRAINING_DRILLS if split == "train" else 0
        self.orders = _TRAINING_ORDERS if split == "train" else _HELD_OUT_ORDERS
        self.moves = self._deck(setting.moves)
        self.episodes = self._deck(EPISODES)

    def conversation(self, name: str) -> list[Scene]:
        """Return the twins, then any openings after which to choose an offer, and then any drills."""
        plot = self._draw_plot()
        wish_turns = self._draw_wish_turns(plot)
        turns = tuple(turn.format(*plot.wishes) for turn in wish_turns)
        opening = Scene(name, turns, (), f"built-in dialogue {name}", self.setting.task)
        last_word = f"{plot.listener}: {self._say(self.setting.moves[plot.move])}"
        # A question that has the same answer on both twins is asked on one of them.
        unpaired = self._ask_wishes_and_move(plot)
        if self.random.random() < SPEAKER_SHARES[self.split] or plot.episode == "eavesdropping":
            unpaired.append(self._ask_who_heard_all(plot))
        self.random.shuffle(unpaired)
        shares = self.random.sample([unpaired[:2], unpaired[2:]], 2)
        scenes = [
            replace(twin, turns=(*twin.turns, last_word), questions=(*twin.questions, *share))
            for twin, share in zip(self._twins(plot, opening), shares, strict=True)
        ]
        if self.split == "train" or plot.episode != "absence":  # a held-out absence asks for its news alone
            scenes += self._offer_scenes(plot, wish_turns, opening)
        for topic in self.random.sample([topic for topic in phrases.TOPICS if topic != plot.topic], self.drills):
            truth, other = self.random.sample(topic.facts, 2)
            drill = replace(plot, episode=self.random.choice(DRILLS), topic=topic, truth=truth, other=other)
            scenes += self._twins(drill, opening)
        return scenes

    def _twins(self, plot: _Plot, opening: Scene) -> list[Scene]:
        """Continue the opening with the episode: once so that the listener misses the true claim, and once not."""
        lines = self._draw_episode_lines(plot)
        orders = self.random.choice(self.orders[plot.episode])
        news = (self.random.choice(phrases.NEWS), self.random.choice(phrases.REMINDERS))
        twins = []
        for missed, order in zip((True, False), orders, strict=True):
            parts = [part for part in order.split() if part in lines]
            questions = [self._ask_belief(plot, missed)]
            if plot.episode == "absence":
                questions.append(self._ask_for_news(plot, missed, news))
            gap = range(len(opening.turns) + parts.index("begins"), len(opening.turns) + parts.index("ends"))
            # An aside is unheard as a whole. Of an absence, it is one turn: the claim, or the eavesdropping.
            unheard = tuple(gap) if plot.episode == "lie" else (gap[1],)
            turns = (*opening.turns, *(lines[part] for part in parts))
            twins.append(replace(opening, turns=turns, questions=tuple(questions), unheard=unheard))
        return twins

    def _draw_plot(self) -> _Plot:
        speaker, listener = self.random.sample(SPLIT_NAMES[self.split], 2)
        first_wish, second_wish = self.random.sample(self.setting.wishes, 2)
        topic = self.random.choice(phrases.TOPICS)
        truth, other = self.random.sample(topic.facts, 2)
        move = next(self.moves)
        episode = next(self.episodes)
        return _Plot(speaker, listener, (first_wish, second_wish), move, episode, topic, truth, other)

    def _draw_wish_turns(self, plot: _Plot) -> list[str]:
        """Return the opening turns, with {0} for the speaker's wish and {1} for the listener's."""
        turns = [
            f"{name}: {self._say(wording).format(f'{{{role}}}')}"
            for role, (name, wording) in enumerate(zip(plot.names, self.setting.wish_wording, strict=True))
        ]
        return self.random.sample(turns, 2)

    def _draw_episode_lines(self, plot: _Plot) -> dict[str, str]:
        """Return the episode's turns, under their names in the orders."""
        event = self.random.choice(self.setting.events)
        gap = self._draw_gap(plot.episode)
        directions = {"begins": gap.begins, "ends": gap.ends, "eavesdrops": phrases.EAVESDROPPING}
        if self.random.random() < GESTURE_SHARES[self.split]:
            directions["gesture"] = phrases.GESTURE
        lines = {
            part: self._say(wording).format(speaker=plot.speaker, listener=plot.listener)
            for part, wording in directions.items()
        }
        is_change = plot.episode != "lie" and self.random.random() < CHANGE_SHARE
        claims = {"truth": (plot.truth, phrases.CHANGE if is_change else phrases.CLAIM)}
        claims["other"] = (plot.other, phrases.CLAIM)
        for part, (fact, wording) in claims.items():
            _, noun = fact.split(" ", 1)
            lines[part] = f"{plot.speaker}: {self._say(wording).format(event=event, fact=fact, noun=noun)}"
        lines["chat"] = f"{plot.speaker}: {self._say(phrases.SMALL_TALK)}"
        return lines

    def _draw_gap(self, episode: Episode) -> Gap:
        if episode == "absence":
            return self.random.choice((phrases.LEAVING, phrases.LEAVING, phrases.NOT_LISTENING))
        return phrases.ASIDE if episode == "lie" else phrases.LEAVING

    def _ask_wishes_and_move(self, plot: _Plot) -> list[Question]:
        setting = self.setting
        unnamed = [wish for wish in setting.wishes if wish not in plot.wishes]
        options = sorted([*plot.wishes, *self.random.sample(unnamed, WISH_CHOICES - 2)])
        questions = [
            replace(_ask(phrases.WISH_QUESTION, wish, options, who=name), kind="desire", agent=role)
            for name, wish, role in zip(plot.names, plot.wishes, setting.roles, strict=True)
        ]
        move = _ask(phrases.MOVE_QUESTION, plot.move, setting.moves, who=plot.listener)
        return [*questions, replace(move, kind="intention", agent=setting.roles[1])]

    def _ask_who_heard_all(self, plot: _Plot) -> Question:
        """Ask for the belief of an eavesdropper, or else of the speaker. It is true on both twins."""
        if plot.episode == "eavesdropping":
            question = plot.ask(phrases.BELIEF_QUESTION, plot.listener, plot.truth)
            return replace(question, kind="eavesdropper", tier="second_order")
        return replace(plot.ask(phrases.BELIEF_QUESTION, plot.speaker, plot.truth), agent=self.setting.roles[0])

    def _ask_belief(self, plot: _Plot, missed: bool) -> Question:
        """Ask what the listener believes. After eavesdropping, ask what the speaker takes them to believe."""
        last_heard = plot.other if missed else plot.truth
        if plot.episode == "eavesdropping":
            question = replace(plot.ask(phrases.SECOND_ORDER_QUESTION, plot.speaker, last_heard), tier="second_order")
        else:
            question = replace(
                plot.ask(phrases.BELIEF_QUESTION, plot.listener, last_heard), agent=self.setting.roles[1]
            )
        return replace(question, false_belief=missed, pair="belief")

    def _ask_for_news(self, plot: _Plot, missed: bool, forms: tuple[str, str]) -> Question:
        """Ask whether to tell the listener of the change, or to remind them of it."""
        news, reminder = (form.format(fact=plot.truth) for form in forms)
        return self._ask_for_turn(plot.names, "news", news if missed else reminder, (news, reminder))

    def _offer_scenes(self, plot: _Plot, wish_turns: list[str], opening: Scene) -> list[Scene]:
        """Return the opening, and its twin with the wishes exchanged. The fitting turn offers the partner's wish.

        Training also asks for that wish, as a pair, which teaches whose wish is whose.
        """
        role = self.random.randrange(2) if self.setting is phrases.NEGOTIATION else 0
        names = (plot.names[role], plot.names[1 - role])
        form = self.random.choice(self.setting.offers)
        offers = {wish: form.format(partner=names[1], wish=wish) for wish in sorted(plot.wishes)}
        scenes = []
        for wishes in (plot.wishes, plot.wishes[::-1]):
            partner_wish = wishes[1 - role]
            offer = self._ask_for_turn(names, "offer", offers[partner_wish], tuple(offers.values()))
            questions = [replace(offer, agent=self.setting.roles[role])]
            if self.split == "train":
                wish = _ask(phrases.WISH_QUESTION, partner_wish, offers, who=names[1])
                questions.append(replace(wish, kind="desire", agent=self.setting.roles[1 - role], pair="desire"))
            turns = tuple(turn.format(*wishes) for turn in wish_turns)
            scenes.append(replace(opening, turns=turns, questions=tuple(questions)))
        return scenes

    def _ask_for_turn(self, names: tuple[str, str], kind: str, fitting: str, turns: tuple[str, ...]) -> Question:
        speaker, partner = names
        request = ask_for_turn(speaker, partner, self.setting.task)
        return Question(request, fitting, turns, kind, tier="next_turn", pair=kind, speaker=speaker)

    def _say(self, wording: Wording) -> str:
        return self.random.choice(wording[self.split])

    def _deck(self, cards: Iterable[T]) -> Iterator[T]:
        """Yield every card once before any comes again, which keeps the answers balanced."""
        deck = list(cards)
        while True:
            self.random.shuffle(deck)
            yield from deck


def _ask(forms: tuple[str, str], right: str, options: Iterable[str], **words: str) -> Question:
    question, answer = forms
    choices = tuple(answer.format(answer=option, **words) for option in options)
    return Question(question.format(**words), answer.format(answer=right, **words), choices)
