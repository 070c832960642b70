"""A bridge's turns and their measures, beside those of the model that reads the text."""

from dataclasses import replace

from modules.costom.speech import SpeechCard, SpokenTurn
from recipes.runtime.report.sections import SHOWN_REPLIES, Findings, Table, shorten, with_interval

PRINTED_TURNS = 3
_MEASURES = {
    "answer_like": "answer-like",
    "on_topic": "on topic",
    "on_other_topic": "on other topic",
    "offers": "offers",
    "log_likelihood": "likelihood",
    "kl": "KL",
}
_NOTE = (
    "Answer-like: the share of turns that open as the answers do. On topic: the share that name something from "
    "their own dialogue; on other topic, from another one, which is chance. Offers: the share that offer something, by "
    "a rule on their words. Likelihood: nats a token of the real next turn, which alone does not tell a mute bridge "
    "from a talking one. KL: nats a token on that turn, from the untuned model that reads the text."
)


def add_speech(findings: Findings, card: SpeechCard, split: str) -> Findings:
    """Return the findings with the speech measures and some turns."""
    rows = [
        [speaker, *(with_interval(card.measures, prefix + key) for key in _MEASURES)]
        for speaker, prefix in (("bridge", ""), ("text control", "control/"))
    ]
    measures = Table(f"Speech, in {len(card.turns)} contexts", ["", *_MEASURES.values()], rows, _NOTE)
    brief = replace(measures, rows=[[cell.partition("\n")[0] for cell in row] for row in rows])
    shown = [
        [shorten(turn.scene.dialogue.strip()), _quote(turn.bridge), _quote(turn.reader), turn.request.answer or ""]
        for turn in card.turns[:SHOWN_REPLIES]
    ]
    samples = Table("Sample turns", ["dialogue", "bridge", "text control", "real turn"], shown, "[…] marks a cut.")
    printed = Table(samples.title, samples.columns[:2], [row[:2] for row in shown[:PRINTED_TURNS]])
    *tables, answers = findings.sections
    return replace(
        findings,
        sections=[*tables, measures, samples, answers],
        results=findings.results | card.results(f"{split}/speech"),
        further_summaries=[brief, printed],
    )


def _quote(said: SpokenTurn) -> str:
    return said.text if said.finished else f"{said.text} […]"
