"""A bridge's answers and scores, as tables and plots."""

import random
import re
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

from modules.costom import Answered, Score, Scorecard
from recipes.runtime.report.intervals import format_interval
from recipes.runtime.report.sections import Findings, Plot, Table, with_interval

SAMPLES = 12
_CONTROLS = {
    "majority": "the commonest training answer to that question",
    "majority_at_turn": "the same, among training dialogues with as many turns",
    "untrained": "the same bridge with its adapter off",
    "swapped": "the trained bridge, given the states of another conversation at the same turn",
    "words": "logistic regression on word counts, which need only tell whether the belief is false",
}


def report_scorecard(title: str, card: Scorecard, split: str) -> Findings:
    """Return the table and plot of the bridge's accuracies beside their controls, and some of its answers."""
    scores = {name or "all": score for name, score in card.scores.items()}
    main = {name: score for name, score in scores.items() if "/" not in name or name == "bigtom/belief_pairs"}
    controls = [name for name in _CONTROLS if any(name in score.controls for score in scores.values())]
    headings = [name.replace("majority_at_", "at ") for name in controls]

    def cells(score: Score) -> list[str]:
        accuracies = [score.accuracy, *(score.controls.get(name) for name in controls)]
        return [
            f"{accuracy.value:.3f}\n({format_interval(accuracy.low, accuracy.high)})" if accuracy else ""
            for accuracy in accuracies
        ]

    def chance(score: Score) -> str:
        return f"{score.chance:.3f}" if score.chance else ""

    def brief_row(name: str, score: Score) -> list[str]:
        accuracy, *control_cells = cells(score)
        values = [cell.partition("\n")[0] for cell in control_cells]
        return [name, str(score.accuracy.n), accuracy.replace("\n", " "), chance(score), *values]

    full = [
        [
            name.replace("/", "/\n"),
            str(score.accuracy.n),
            *cells(score),
            chance(score),
            str(score.unfinished),
        ]
        for name, score in scores.items()
    ]
    note = " ".join(
        [
            "In brackets, 95% intervals that allow for questions on one conversation being alike.",
            *(f"{heading.capitalize()}: {_CONTROLS[name]}." for name, heading in zip(controls, headings, strict=True)),
            *_describe_sampling(card),
            "A control is absent where it has no training data, or no other conversation to take.",
            "A pair is one question on two twins, and is right only if both are. Whoever gives both one answer, as the "
            "majority does, scores 0, so compare pairs with chance. Built-in twins have the same words, so the words' "
            "control gives both one answer too.",
            "Two beliefs: a false belief and another agent's on the same dialogue, right only if both are.",
            "Unfinished: generated answers that reached the token limit, which count as wrong.",
        ]
    )
    sample = random.Random(0).sample(card.answers, min(SAMPLES, len(card.answers)))
    sections: list[Table | Plot] = [
        Plot(title, lambda axes: _draw_bars(axes, main, controls)),
        Table("By kind and agent", ["questions", "n", "accuracy", *headings, "chance", "unfinished"], full, note),
        *_shift_tables(scores),
        _answer_table("A random sample of answers", sample),
    ]
    brief = [brief_row(name, score) for name, score in main.items()]
    summary = Table(title, ["", "n", "accuracy (95%)", "chance", *headings], brief)
    return Findings(summary, sections, [_record(answer) for answer in card.answers], card.results(split))


def _shift_tables(scores: dict[str, Score]) -> list[Table]:
    """Return the table of the pairs' shifts, if there are any."""
    rows = [
        [name, str(score.accuracy.n), with_interval(score.shift, "shift")]
        for name, score in scores.items()
        if "shift" in score.shift
    ]
    note = "The share of pairs in which the odds between the two answers move the right way. Chance is 0.5."
    return [Table("Shift between twins", ["pairs", "n", "shift"], rows, note)] if rows else []


def _describe_sampling(card: Scorecard) -> list[str]:
    conversations = {answer.scene.conversation for answer in card.answers}
    controlled = {answer.scene.conversation for answer in card.answers if "untrained" in answer.controls}
    if controlled == conversations or not controlled:
        return []
    return [
        f"Untrained and swapped are on {len(controlled)} of the {len(conversations)} conversations, drawn at random."
    ]


def report_answers(answers: Sequence[Answered]) -> Findings:
    """Return the table of the bridge's answers."""
    shown = answers[:SAMPLES]
    title = "Answers" if len(shown) == len(answers) else f"The first {SAMPLES} of {len(answers)} answers"
    summary = Table(title, ["question", "answer"], [[answered.question.text, answered.answer] for answered in shown])
    return Findings(summary, [_answer_table(title, shown)], [_record(answer) for answer in answers])


def _answer_table(title: str, answers: Sequence[Answered]) -> Table:
    rows = [
        [answer.scene.dialogue.strip(), answer.question.text, answer.answer, answer.question.answer or ""]
        for answer in answers
    ]
    return Table(title, ["dialogue", "question", "answer", "right answer"], rows, "All are in predictions.jsonl.")


def _record(answered: Answered) -> dict[str, Any]:
    return {
        "conversation": answered.scene.conversation,
        "turns": len(answered.scene.turns),
        "question": answered.question.text,
        "tier": answered.question.tier,
        "kind": answered.question.kind,
        "agent": answered.question.agent,
        "false_belief": answered.question.false_belief,
        "answer": answered.question.answer,
        "prediction": answered.answer,
        "controls": answered.controls,
    }


def _draw_bars(axes: Axes, scores: dict[str, Score], controls: list[str]) -> None:
    names = ["trained bridge", *controls]
    colours = ["#1f6fb2", "#e2e5e9", "#c6ccd3", "#a9b1bb", "#78828f", "#e0b060"]
    width = 0.8 / len(names)
    for offset, (name, colour) in enumerate(zip(names, colours, strict=False)):
        accuracies = [score.controls.get(name) if offset else score.accuracy for score in scores.values()]
        bars = {place + (offset + 0.5) * width - 0.4: accuracy for place, accuracy in enumerate(accuracies) if accuracy}
        errors = [
            [max(0, bar.value - bar.low) for bar in bars.values()],
            [max(0, bar.high - bar.value) for bar in bars.values()],
        ]
        heights = [bar.value for bar in bars.values()]
        axes.bar(list(bars), heights, width, yerr=errors, color=colour, label=name, error_kw={"linewidth": 0.7})
    axes.set_xticks(range(len(scores)), [re.sub("[_/]", "\n", name) for name in scores])
    axes.set(ylabel="accuracy", ylim=(0, 1))
    axes.legend(ncols=len(names), loc="lower center", bbox_to_anchor=(0.5, 1))
