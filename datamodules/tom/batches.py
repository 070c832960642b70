"""Questions as the two sets of rows that the bridge runs: the encoder's and the decoder's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from datamodules.batching import ChatFormat, Exchange, Packer, Rows, Targets, find_targets
from datamodules.errors import InputError, setting
from datamodules.tom.scene import Question, Scene


class Query:
    """A question on a scene, tokenised. Not a dataclass, which Lightning would search for tensors, token by token."""

    def __init__(
        self, scene: Scene, question: Question, exchange: Exchange, options: list[Exchange], room: int
    ) -> None:
        self.scene = scene
        self.question = question
        self.exchange = exchange  # with the right answer
        self.options = options  # with each choice
        self.room = room  # how many tokens a generated answer may have


Conversation = list[Query]


def answer_tokens(queries: Sequence[Query]) -> int:
    """Count the tokens of the queries' right answers."""
    return sum(query.exchange.reply_length for query in queries)


def on_mental_states(queries: Sequence[Query]) -> list[Query]:
    """Leave out the queries that ask for the next turn."""
    return [query for query in queries if query.question.tier != "next_turn"]


@dataclass
class BridgeRows:
    """The states at the encoder's `sources` replace those at the decoder's `placeholders`, pair by pair."""

    encoder: Rows
    decoder: Rows
    sources: Tensor  # [dialogue tokens]
    placeholders: Tensor  # [dialogue tokens]


@dataclass
class ReplyBatch:
    """Packed dialogues and questions, with the replies whose likelihood is wanted."""

    rows: BridgeRows
    targets: Targets


@dataclass
class PromptBatch:
    """Packed dialogues and questions, to generate replies from."""

    rows: BridgeRows
    tips: Tensor  # [prompts]: the decoder's slot of each last token


@dataclass
class Quiz:
    """Queries to answer: by choosing where they have choices, and by generating where they have none."""

    queries: list[Query]
    options: ReplyBatch | None  # every choice of every query that has some
    prompts: PromptBatch | None  # every other query


def encode_scenes(
    scenes: Sequence[Scene], chat: ChatFormat, max_length: int, max_new_tokens: int, *, choices: bool = True
) -> list[Query]:
    """Tokenise every question, and refuse one that does not fit in `max_length` or in the model."""
    limit = min(max_length, chat.max_length or max_length)
    queries = []
    for scene in scenes:
        for question in scene.questions:
            replies = [question.answer or "?", *(question.choices if choices else ())]
            exchange, *options = encoded = chat.encode([(scene.dialogue, question.text, reply) for reply in replies])
            if (length := max(len(row.ids) for row in encoded)) > limit:
                advice = (
                    f"raise {setting('data.max_length')}"
                    if limit != chat.max_length
                    else "use a model with a longer context"
                )
                raise InputError(
                    f"{scene.place}: the dialogue is too long. With a question and its answer it has {length} tokens, "
                    f"and the limit is {limit}. Shorten it, or {advice}."
                )
            room = min(max(max_new_tokens, exchange.reply_length), limit - exchange.reply_start)
            queries.append(Query(scene, question, exchange, options, room))
    return queries


@dataclass(frozen=True)
class BridgePacker:
    """Packs dialogues for the encoder, and questions with placeholders for the decoder."""

    packer: Packer
    placeholder_id: int

    def replies(self, exchanges: Sequence[Exchange]) -> ReplyBatch:
        rows, slots = self._pack(exchanges, [exchange.ids[:-1] for exchange in exchanges], to_continue=False)
        places = [np.arange(exchange.reply_start, len(exchange.ids)) for exchange in exchanges]
        return ReplyBatch(rows, find_targets([exchange.ids for exchange in exchanges], places, slots))

    def prompts(self, exchanges: Sequence[Exchange]) -> PromptBatch:
        rows, slots = self._pack(exchanges, [exchange.prompt for exchange in exchanges], to_continue=True)
        return PromptBatch(rows, torch.tensor([path[-1] for path in slots]))

    def answers(self, conversations: list[Conversation]) -> ReplyBatch:
        """Pack the right answers on mental states."""
        return self.replies([query.exchange for queries in conversations for query in on_mental_states(queries)])

    def quiz(self, conversations: list[Conversation], *, both: bool = False) -> Quiz:
        """Pack conversations' questions for answering.

        With `both`, a part that no query needs holds a stand-in, so that all ranks run the same passes.
        """
        queries = [query for conversation in conversations for query in conversation]
        stand_in = [queries[0].exchange] if both else []
        options = [option for query in queries for option in query.options] or stand_in
        prompts = [query.exchange for query in queries if not query.options] or stand_in
        return Quiz(queries, self.replies(options) if options else None, self.prompts(prompts) if prompts else None)

    def _pack(
        self, exchanges: Sequence[Exchange], sequences: list[tuple[int, ...]], to_continue: bool
    ) -> tuple[BridgeRows, list[np.ndarray]]:
        dialogues = list(dict.fromkeys(exchange.ids[: exchange.context.stop] for exchange in exchanges))
        encoder, encoder_slots = self.packer.pack(dialogues)
        read = dict(zip(dialogues, encoder_slots, strict=True))

        # While packing, a dialogue's tokens are negative: they merge with equal dialogue tokens, but never with a
        # question that happens to begin like the next turn. Then they are all blanked out.
        marked = [
            (
                *ids[: exchange.context.start],
                *(~token for token in ids[exchange.context]),
                *ids[exchange.context.stop :],
            )
            for exchange, ids in zip(exchanges, sequences, strict=True)
        ]
        decoder, slots = self.packer.pack(marked, to_continue=to_continue)
        decoder.input_ids[decoder.input_ids < 0] = self.placeholder_id

        sources = np.concatenate(
            [read[exchange.ids[: exchange.context.stop]][exchange.context] for exchange in exchanges]
        )
        written = np.concatenate([path[exchange.context] for exchange, path in zip(exchanges, slots, strict=True)])
        placeholders, first = np.unique(written, return_index=True)
        return BridgeRows(encoder, decoder, torch.tensor(sources[first]), torch.tensor(placeholders)), slots
