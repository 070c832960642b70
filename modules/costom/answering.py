"""A bridge's answers: the likeliest choice where there are choices, and otherwise greedy text."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from datamodules import InputError
from datamodules.batching import ChatFormat
from datamodules.tom.batches import Query, Quiz
from datamodules.tom.exams import Exam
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
            choice = query.question.choices[int(options.argmax())]
            answers[query] = Answered(query.scene, query.question, choice, log_probs=tuple(options.tolist()))
    if quiz.prompts:
        opened = [query for query in quiz.queries if not query.options]
        replies = bridge.generate(quiz.prompts, [query.room for query in opened] or [1], chat.stop_ids)
        for query, reply in zip(opened, replies, strict=False):
            text, finished = chat.read_reply(reply)
            answers[query] = Answered(query.scene, query.question, text if finished else text + CUT_MARK, not finished)
    return [answers[query] for query in quiz.queries]


def answer_exam(bridge: Bridge, exam: Exam, chat: ChatFormat) -> list[Answered]:
    """Return the bridge's answers, with those of the untrained and the swapped control where the exam asks them."""
    assert exam.quiz is not None
    answers = answer_quiz(bridge, exam.quiz, chat)
    controls = {"untrained": (replace(bridge, trained=False), exam.untrained), "swapped": (bridge, exam.swapped)}
    for name, (control, quiz) in controls.items():
        guesses = answer_quiz(control, quiz, chat) if quiz else []
        for place, guess in zip(exam.controlled, guesses, strict=False):  # a stand-in has no place
            answers[place].controls[name] = guess.answer
    return answers


def spell_out_choices(choices: Sequence[str], written: str) -> dict[str, str]:
    """Return each choice as it is, and after each opening of the bridge's `written` answer, mapped to the choice.

    A bridge that has learnt to say "Bo thinks it is at the lake" finds a bare "the lake" as unlikely as any reply.
    """
    words = written.removesuffix(CUT_MARK).split()
    full_stop = "." if written.endswith(".") else ""
    completed = {
        " ".join([*words[:length], choice.removesuffix(full_stop) + full_stop]): choice
        for length in range(len(words))
        for choice in choices
    }
    return completed | {choice: choice for choice in choices}
