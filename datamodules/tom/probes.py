"""Mental states as labels for probes on the states that cross the bridge."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from datamodules.batching import ChatFormat
from datamodules.probing import ProbeSet
from datamodules.tom.scene import Question, Scene, by_conversation, main_questions

FITTED_SCENES = 512
SCORED_SCENES = 256
CLASSES = 32


def label_scenes(training: list[Scene], validation: list[Scene], chat: ChatFormat) -> ProbeSet | None:
    """Return the dialogues as probe data, to be read at their mean state.

    `belief` is the answer to a dialogue's first belief question, and `belief_2` to its second.

    Only a label's commonest answers are classes. A label is left out unless two of them recur in training, and one in
    validation.
    """
    training, validation = _scenes_to_probe(training), _scenes_to_probe(validation)
    fitted = len(training[:FITTED_SCENES])
    scenes = [*training[:FITTED_SCENES], *validation[:SCORED_SCENES]]
    answers: dict[str, list[str | None]] = defaultdict(lambda: [None] * len(scenes))
    for index, scene in enumerate(scenes):
        asked: Counter[str] = Counter()
        for question in scene.questions:
            asked[kind := question.kind or "answer"] += 1
            if asked[kind] <= 2:
                answers[kind if asked[kind] == 1 else f"{kind}_2"][index] = _without_subject(question)
    labels = {}
    for name, given in sorted(answers.items()):
        common = {answer for answer, count in Counter(filter(None, given[:fitted])).most_common(CLASSES) if count > 1}
        if len(common) > 1 and common.intersection(given[fitted:]):
            labels[name] = [answer if answer in common else None for answer in given]
    if not labels:
        return None
    exchanges = chat.encode([(scene.dialogue, "?", "?") for scene in scenes])
    return ProbeSet(
        examples=[exchange.ids[: exchange.context.stop] for exchange in exchanges],
        labels=labels,
        positions=[exchange.context for exchange in exchanges],
        groups=[scene.conversation for scene in scenes],
        texts=[scene.dialogue for scene in scenes],
        held_out=[index >= fitted for index in range(len(scenes))],
    )


def _scenes_to_probe(scenes: list[Scene]) -> list[Scene]:
    """Keep the main questions. Of a conversation of twins keep one scene, with all the questions that hold for it."""
    kept = []
    for number, conversation in enumerate(by_conversation(main_questions(scenes))):
        twins = conversation[:2]
        if len(twins) == 2 and twins[0].turns != twins[1].turns and sorted(twins[0].turns) == sorted(twins[1].turns):
            twin = twins[number // 2 % 2]
            shared = [question for scene in twins for question in scene.questions if not question.pair]
            own = [question for question in twin.questions if question.pair]
            kept.append(replace(twin, questions=(*own, *sorted(shared, key=lambda question: question.agent or ""))))
        else:
            kept += conversation
    return kept


def _without_subject(question: Question) -> str | None:
    """Return a question's answer without the name that it opens with, since that only repeats the question's."""
    first, _, rest = (question.answer or "").partition(" ")
    return rest if rest and first in re.findall(r"\w+", question.text) else question.answer
