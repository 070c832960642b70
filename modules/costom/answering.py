"""A bridge's answers: the likeliest choice where there are choices, and otherwise greedy text."""

import torch

from datamodules import InputError
from datamodules.batching import ChatFormat
from datamodules.tom.batches import Query, Quiz
from modules.costom.bridge import Bridge
from modules.costom.scoring import Answered

CUT_MARK = " [unfinished]"


@torch.no_grad()
def answer_quiz(bridge: Bridge, quiz: Quiz, chat: ChatFormat) -> list[Answered]:
    """Return the bridge's answers, in the order of the quiz's queries."""
    answers: dict[Query, Answered] = {}
    if quiz.options:
        closed = [query for query in quiz.queries if query.options]
        sizes = [len(query.options) for query in closed]
        totals = quiz.options.targets.totals(bridge.log_probs(quiz.options)).cpu()
        if not totals.isfinite().all():
            raise InputError("The likelihood of a choice is not finite. Run the model in float32.")
        for query, options in zip(closed, totals.split(sizes or 1), strict=False):  # a stand-in answers no query
            answers[query] = Answered(query.scene, query.question, query.question.choices[int(options.argmax())])
    if quiz.prompts:
        opened = [query for query in quiz.queries if not query.options]
        replies = bridge.generate(quiz.prompts, [query.room for query in opened] or [1], chat.stop_ids)
        for query, reply in zip(opened, replies, strict=False):
            text, finished = chat.read_reply(reply)
            answers[query] = Answered(query.scene, query.question, text if finished else text + CUT_MARK, not finished)
    return [answers[query] for query in quiz.queries]
