"""Whether a bridge still talks: its turns, beside those of the untuned model that reads the text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from datamodules.batching import ChatFormat
from datamodules.tom import Question, Scene
from datamodules.tom.exams import SpeechBatch
from datamodules.tom.offers import makes_offer
from datamodules.tom.scene import NAMES, rename, speakers_in, split_turn
from modules.costom.bridge import Bridge
from modules.costom.loss import divergences
from modules.evaluation import mean_with_interval, measure_accuracy

_WORD = re.compile(r"\w+")
_WORD_OR_COMMA = re.compile(r"\w+|,")
_SUBJECT = "<subject>"
_SHORTEST_TOPIC = 3  # letters, which leaves out the ends of "I'll" and "we've"


@dataclass(frozen=True)
class SpokenTurn:
    """What one model says in a context, and how likely it finds what was really said."""

    text: str
    finished: bool
    log_prob: float


@dataclass(frozen=True)
class SpeechSample:
    """A request to speak, with the bridge's turn and the text reader's."""

    scene: Scene
    request: Question  # its answer is the real turn
    bridge: SpokenTurn
    reader: SpokenTurn
    divergence: float  # KL(reader ‖ bridge), summed over the real turn
    tokens: int  # in the real turn


@dataclass(frozen=True)
class SpeechCard:
    """A split's turns and their measures. The text reader's begin with `control/`."""

    turns: list[SpeechSample]
    measures: dict[str, float]

    def results(self, prefix: str) -> dict[str, float]:
        return {f"{prefix}/{key}": value for key, value in self.measures.items()}


@torch.no_grad()
def speak_beside_reader(bridge: Bridge, batch: SpeechBatch, chat: ChatFormat) -> list[SpeechSample]:
    """Let the bridge and the text reader each write the next turn, and score the real one."""
    targets = batch.real_turns.targets
    limits = [query.room for query in batch.queries]

    def speak(speaker: Bridge) -> tuple[list[SpokenTurn], torch.Tensor]:
        replies = speaker.generate(batch.prompts, limits, chat.stop_ids)
        distributions = speaker.log_distributions(batch.real_turns)[targets.index]
        log_probs = targets.totals(distributions.gather(1, targets.tokens[:, None])[:, 0]).tolist()
        said = [SpokenTurn(*chat.read_reply(ids), log_prob) for ids, log_prob in zip(replies, log_probs, strict=True)]
        return said, distributions

    bridges, bridge_distributions = speak(bridge)
    readers, reader_distributions = speak(bridge.text_reader)
    totals = targets.totals(divergences(reader_distributions, bridge_distributions)).tolist()
    return [
        SpeechSample(query.scene, query.question, said, read, divergence, query.exchange.reply_length)
        for query, said, read, divergence in zip(batch.queries, bridges, readers, totals, strict=True)
    ]


def score_speech(turns: list[SpeechSample], answered: Sequence[Scene]) -> SpeechCard:
    """Measure both models' turns. The answers of the `answered` scenes show what form a turn must not have."""
    forms = AnswerForms.of(answered)
    groups = [turn.scene.conversation for turn in turns]
    tokens = [turn.tokens for turn in turns]
    others = [_another_conversation(turns, place) for place in range(len(turns))]
    measures: dict[str, float] = {"n": len(turns)}
    measures |= mean_with_interval("kl", [turn.divergence / turn.tokens for turn in turns], groups, weights=tokens)
    for prefix, said in (("", [turn.bridge for turn in turns]), ("control/", [turn.reader for turn in turns])):
        spoken = list(zip((turn.text for turn in said), turns, others, strict=True))
        shares = {
            "answer_like": [forms.match(text, turn.scene) for text, turn, _ in spoken],
            "on_topic": [is_on_topic(text, turn.scene, turn.request) for text, turn, _ in spoken],
            "on_other_topic": [is_on_topic(text, other.scene, other.request) for text, _, other in spoken],
            "offers": [makes_offer(text) for text, _, _ in spoken],
        }
        if len(set(groups)) < 2:
            del shares["on_other_topic"]
        for name, verdicts in shares.items():
            measures |= measure_accuracy(verdicts, groups).results(prefix + name)
        per_token = [turn.log_prob / count for turn, count in zip(said, tokens, strict=True)]
        measures |= mean_with_interval(f"{prefix}log_likelihood", per_token, groups, weights=tokens)
    return SpeechCard(turns, measures)


@dataclass(frozen=True)
class AnswerForms:
    """The first two words of answers, with a placeholder where the first is whom the question asks about."""

    openings: frozenset[tuple[str, ...]]
    subjects: frozenset[str]

    @classmethod
    def of(cls, scenes: Sequence[Scene]) -> "AnswerForms":
        openings = set()
        subjects = {"he", "she", *_words(" ".join(NAMES))}
        for scene in scenes:
            speakers = speakers_in(scene.turns)
            for question in scene.questions:
                opening = _opening(question.answer or "", speakers)
                if question.tier == "next_turn" or not opening:
                    continue
                asked = set(_words(_join_names(question.text, speakers))) - ENGLISH_STOP_WORDS
                if opening[0] in asked and len(opening) > 1:
                    subjects.add(opening[0])
                    opening[0] = _SUBJECT
                openings.add(tuple(opening))
        return cls(frozenset(openings), frozenset(subjects))

    def match(self, text: str, scene: Scene) -> bool:
        """Return whether a turn opens as an answer does, whoever it is about, or is an answer of one word."""
        speakers = speakers_in(scene.turns)
        label, spoken = split_turn(text)
        opening = _opening(spoken if label in speakers else text, speakers)
        if opening and opening[0] in self.subjects.union(_words(_join_names(" ".join(speakers), speakers))):
            return (_SUBJECT, *opening[1:]) in self.openings or tuple(opening) in self.openings
        return tuple(opening) in self.openings


def is_on_topic(text: str, scene: Scene, request: Question) -> bool:
    """Return whether a turn shares a word with the dialogue, other than a stop word, a name or one of the request."""
    given = ENGLISH_STOP_WORDS.union(_words(" ".join([request.text, *speakers_in(scene.turns)])))
    topics = {word for word in _words(scene.dialogue) if len(word) >= _SHORTEST_TOPIC} - given
    return not topics.isdisjoint(_words(text))


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _opening(text: str, speakers: Sequence[str]) -> list[str]:
    """Return the first two words. A name counts as one, and so does a comma, which sets "Bo, will" from "Bo will"."""
    return _WORD_OR_COMMA.findall(_join_names(text, speakers).casefold())[:2]


def _join_names(text: str, speakers: Sequence[str]) -> str:
    return rename(text, {name: "_".join(_WORD.findall(name)) for name in speakers})


def _another_conversation(turns: list[SpeechSample], place: int) -> SpeechSample:
    """Return the next turn that is of another conversation, or this one if there is none."""
    present = turns[place]
    following = [*turns[place:], *turns[:place]]
    return next((turn for turn in following if turn.scene.conversation != present.scene.conversation), present)
