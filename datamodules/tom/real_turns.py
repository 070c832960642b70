"""Requests to speak, each with the turn that comes next."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from datamodules.batching import ChatFormat
from datamodules.splits import Split
from datamodules.tom.batches import Conversation, Query
from datamodules.tom.builtin import generate_scenes
from datamodules.tom.campsite import write_fitting_turn
from datamodules.tom.contexts import Context, contexts_in, draw_contexts
from datamodules.tom.scene import Scene, by_conversation, distinct_scenes, speakers_in

TURN_TOKENS = 32  # where a generated turn is cut
BORROWED_CONVERSATIONS = 64


@dataclass(frozen=True)
class RealTurns:
    """Tokenises the turns of conversations. Stories have none, so built-in turns stand in for theirs."""

    chat: ChatFormat

    def draw(self, conversation: Conversation, rng: random.Random) -> Query | None:
        """Return one of a conversation's turns, if it has any. Half of the time, the speaker is told what they want."""
        return self._draw_among(_contexts_of(conversation), rng)

    def draw_fitting(self, conversation: Conversation, rng: random.Random) -> Query | None:
        """Return a turn that is written from a campsite negotiation's labels, if the conversation has such labels.

        The people's own offers vary too much for a small bridge: taught those, it repeats one phrase without end.
        """
        contexts = []
        for query in conversation:
            if fitting := write_fitting_turn(query.question):
                partner, turn = fitting
                speakers = [name for name in speakers_in(query.scene.turns) if name != partner]
                contexts += [Context(query.scene.turns, name, utterance=turn, scene=query.scene) for name in speakers]
        return self._draw_among(contexts, rng)

    def _draw_among(self, contexts: Sequence[Context], rng: random.Random) -> Query | None:
        if not contexts:
            return None
        query = self._encode(rng.choice(contexts), with_priorities=rng.random() < 0.5)
        return query if self._fits(query) else None

    def borrow(self, rng: random.Random) -> Query:
        """Return a turn of the built-in training dialogues."""
        conversation = rng.choice(by_conversation(_borrowed_scenes("train")))
        return self._encode(contexts_in(conversation)[0], with_priorities=False)

    def sample(self, scenes: Sequence[Scene], split: Split, count: int, seed: int) -> list[Query]:
        """Return up to `count` turns of a held-out split.

        The speaker is not told what they want, so whatever they name has come from the dialogue.
        """
        contexts = draw_contexts(scenes, count, seed, exactly=False)
        contexts = contexts or draw_contexts(_borrowed_scenes(split), count, seed, exactly=False)
        queries = [self._encode(context, with_priorities=False) for context in contexts]
        return list(filter(self._fits, queries))

    def _encode(self, context: Context, with_priorities: bool) -> Query:
        request = context.instruct(with_priorities=with_priorities)
        scene = context.with_questions([request])
        [exchange] = self.chat.encode([(scene.dialogue, request.text, request.answer or "")])
        return Query(scene, request, exchange, [], TURN_TOKENS)

    def _fits(self, query: Query) -> bool:
        """Return whether the model has positions for the real turn, and for a generated one."""
        length = query.exchange.reply_start + max(query.exchange.reply_length, TURN_TOKENS)
        return length <= (self.chat.max_length or length)


def _contexts_of(conversation: Conversation) -> list[Context]:
    return contexts_in(distinct_scenes(query.scene for query in conversation))


@cache
def _borrowed_scenes(split: Split) -> list[Scene]:
    return generate_scenes(split, BORROWED_CONVERSATIONS, seed=0)
