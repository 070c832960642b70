"""What a conversation teaches in a training step, and the batch that holds it."""

import random
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from datamodules.tom.batches import BridgePacker, Conversation, Query, ReplyBatch, answer_tokens, on_mental_states
from datamodules.tom.real_turns import RealTurns
from datamodules.tom.scene import find_twins


@dataclass(frozen=True)
class LossInputs:
    """What the loss needs besides the right answers."""

    wrong_choices: bool = False
    anchor_turn: bool = False
    turns: bool = False


@dataclass
class Lesson:
    """One conversation's part in a training step."""

    queries: Conversation  # on mental states
    turns: list[Query]  # requests to speak, each with a turn to learn
    anchor_turn: Query | None  # such a request, on whose turn the bridge is compared with the model that reads the text


@dataclass
class LessonBatch(ReplyBatch):
    """Replies in this order: the right answers, the turns to learn, the wrong choices and the anchor's turns."""

    answer_tokens: int
    turn_tokens: int
    right: Tensor  # [questions with wrong choices]: the right reply
    wrong: Tensor  # [those questions, most wrong choices]: the other replies, padded with -1
    twins: Tensor  # [pairs, 2]: places among those questions
    anchor_turns: ReplyBatch | None  # those alone, for the model that reads the text


@dataclass(frozen=True)
class LessonSampler:
    """Draws a lesson from a conversation each time that it comes up.

    Args:
        loss_inputs: What lessons hold.
        max_rounds: The most rounds whose questions are asked.
        real_turns: The training conversations' own turns.
        has_fitting_turns: Whether the data says which turns fit the partner. If so, a lesson teaches one pair of them.
            Otherwise it teaches one that is written from a campsite negotiation's labels, or else a real one.
    """

    loss_inputs: LossInputs
    max_rounds: int | None
    real_turns: RealTurns
    has_fitting_turns: bool

    def draw(self, conversation: Conversation, rng: random.Random) -> Lesson:
        queries = self._draw_rounds(on_mental_states(conversation), rng)
        loss_inputs = self.loss_inputs
        real_turn = self.real_turns.draw(conversation, rng) if loss_inputs.anchor_turn or loss_inputs.turns else None
        turns = []
        if loss_inputs.turns and self.has_fitting_turns:
            turns = _draw_pair_of_turns(conversation, rng)
        elif loss_inputs.turns and real_turn:
            turns = [self.real_turns.draw_fitting(queries, rng) or real_turn]
        anchor_turn = (real_turn or self.real_turns.borrow(rng)) if loss_inputs.anchor_turn else None
        return Lesson(queries, turns, anchor_turn)

    def _draw_rounds(self, queries: Conversation, rng: random.Random) -> Conversation:
        rounds = sorted({len(query.scene.turns) for query in queries})
        drawn = rng.sample(rounds, min(len(rounds), self.max_rounds or len(rounds)))
        return [query for query in queries if len(query.scene.turns) in drawn]


def _draw_pair_of_turns(conversation: Conversation, rng: random.Random) -> list[Query]:
    turns = [query for query in conversation if query.question.tier == "next_turn"]
    twins = find_twins([(query.scene, query.question) for query in turns])
    return [turns[place] for place in rng.choice(twins)] if twins else []


def pack_lessons(packer: BridgePacker, lessons: list[Lesson]) -> LessonBatch:
    """Pack lessons for training. All replies of a conversation share its tokens."""
    queries = [query for lesson in lessons for query in lesson.queries]
    turns = [query for lesson in lessons for query in lesson.turns]
    anchor_turns = [lesson.anchor_turn.exchange for lesson in lessons if lesson.anchor_turn]
    taught = [*queries, *turns]
    right = [place for place, query in enumerate(taught) if len(query.options) > 1]
    closed = [taught[place] for place in right]
    wrong_options = [[option for option in query.options if option != query.exchange] for query in closed]

    wrong = torch.full((len(closed), max(map(len, wrong_options), default=1)), -1)
    starts = accumulate(map(len, wrong_options), initial=len(taught))
    for row, start, options in zip(wrong, starts, wrong_options, strict=False):
        row[: len(options)] = torch.arange(start, start + len(options))
    twins = find_twins([(query.scene, query.question) for query in closed])

    exchanges = [query.exchange for query in taught] + [option for options in wrong_options for option in options]
    batch = packer.replies([*exchanges, *anchor_turns])
    return LessonBatch(
        batch.rows,
        batch.targets,
        answer_tokens=answer_tokens(queries),
        turn_tokens=answer_tokens(turns),
        right=torch.tensor(right, dtype=torch.long),
        wrong=wrong,
        twins=torch.tensor(twins, dtype=torch.long).view(-1, 2),
        anchor_turns=packer.replies(anchor_turns) if anchor_turns else None,
    )
