"""A bridge's answers: the likeliest choice where there are choices, and otherwise greedy text."""

import torch

from datamodules.batching import ChatFormat
from datamodules.tom.batches import Query, Quiz
from modules.costom.bridge import Bridge
from modules.costom.scoring import Answered
from modules.loss import require_finite

CUT_MARK = " [unfinished]"


@torch.no_grad()
def answer_quiz(bridge: Bridge, quiz: Quiz, chat: ChatFormat) -> list[Answered]:
    """In the order of the quiz's queries."""
    answers: dict[Query, Answered] = {}
    if quiz.options:
        closed = [query for query in quiz.queries if query.options]
        sizes = [len(query.options) for query in closed]
        log_probs = bridge.log_probs(quiz.options)
        totals = log_probs.new_zeros(sum(sizes)).index_add_(0, quiz.options.targets.owners, log_probs)
        require_finite(totals, "The likelihood of a choice")
        for query, options in zip(closed, totals.cpu().split(sizes), strict=True):
            answers[query] = Answered(query.scene, query.question, query.question.choices[int(options.argmax())])
    if quiz.prompts:
        opened = [query for query in quiz.queries if not query.options]
        replies = bridge.generate(quiz.prompts, [query.room for query in opened], chat.stop_ids)
        for query, reply in zip(opened, replies, strict=True):
            unfinished = reply[-1] not in chat.stop_ids
            text = chat.decode(reply) + CUT_MARK if unfinished else chat.decode(reply[:-1])
            answers[query] = Answered(query.scene, query.question, text, unfinished)
    return [answers[query] for query in quiz.queries]
