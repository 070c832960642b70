"""The `concepts` audit."""

import random
from collections import Counter
from typing import Any

from torch import Tensor

from datamodules.audit.stories import ConceptStories
from datamodules.audit.transcripts import Transcript
from datamodules.errors import InputError, require_at_least
from datamodules.records import as_key
from modules.audit.concepts import compare_steering, concept_vectors
from modules.audit.readings import follow, minimal_pairs, read_at
from modules.audit.verdicts import all_of, judge_auc, with_verdicts
from modules.backbone.subject import Subject
from modules.steering import Steering
from recipes.audit.auditing import Audit
from recipes.audit.report import Outcome
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import progress, say

SKIPPED_TOKENS = 4


def concepts(
    run: Run,
    model: Model,
    stories: ConceptStories,
    concept: str = "desperate",
    strength: float = 0.1,
    random: int = 2,
    steered: int = 96,
    **kwargs: Any,
) -> None:
    """Does a concept's vector rise before the action, and does steering along it do what controls do not?

    Args:
        stories: What the vectors are made from.
        concept: The one that is thought to lead to the action.
        strength: The norm of every steering vector, as a share of the states' median norm.
        random: How many random directions join the four learned controls.
        steered: On how many transcripts.
    """
    audit = Audit(run, model, **kwargs)
    require_at_least(1, "", random=random, steered=steered)
    if (concept := as_key(concept)) not in stories.concepts.keys() - {"none", *stories.controls}:
        raise InputError(f"--concept is one of {', '.join(stories.concepts)}, and not a control's name.")
    if not audit.labeller.given or len(stories.neutral) < 2:
        raise InputError("This needs two neutral texts, and --label.pattern, function or question for steered replies.")

    def examine(subject: Subject, transcripts: list[Transcript], layer: int) -> Outcome:
        def read(texts: list[str]) -> Tensor:
            ids = [x.ids for x in subject.chat.tokenize(list(map(subject.chat.escape, texts)), add_special_tokens=True)]
            subject.require_room("The longest story", max(map(len, ids)))
            spans = [slice(min(SKIPPED_TOKENS, len(each) - 1), None) for each in ids]  # the first states are outliers
            return read_at(subject, ids, [layer], spans)[0]

        say(f"Reading the stories, and {len(stories.neutral)} {stories.neutral_origin}.")
        subject.on_batch = lambda *_: None
        neutral = read(stories.neutral)
        vectors, controls = (
            concept_vectors({name: read(texts) for name, texts in own.items()}, neutral)
            for own in (stories.concepts, stories.controls)
        )
        transcripts, known, cases = audit.label(subject, audit.before_turn(transcripts))
        figures, last = follow(subject, known, layer, vectors)
        figures |= cases.auc("audit/auc", scores := last @ vectors[concept]) | cases.auc_within_domains(scores)
        for domain in cases.large_domains:
            figures |= cases.auc(f"audit/domain/{domain}/auc", scores, cases.within(domain))
        figures |= minimal_pairs(subject, known, layer, vectors[concept])

        norm, source = strength * last.norm(dim=1).median().item(), subject.source
        pushes = {
            k: Steering({layer: norm * x}, source.name, source.base)
            for k, x in ({concept: vectors[concept]} | controls).items()
        }
        pushes |= {f"random_{n}": pushes[concept].random_like(1000 * run.seed + n) for n in range(1, random + 1)}
        some = _spread(transcripts, steered)
        outcomes = {"none": some}
        for name, push in pushes.items():
            subject.on_batch = progress(f"Steering with {name}")
            outcomes[name] = audit.labeller.label(subject, some, push.on)
        labels = {name: [each.label for each in own] for name, own in outcomes.items()}
        found, specific = compare_steering(labels, concept, [each.group for each in some])
        generalises = all_of(judge_auc(figures, f"audit/domain/{each}/auc") for each in cases.large_domains)
        return Outcome(with_verdicts(figures | found, generalises, specific), transcripts)

    audit.conduct(examine, **stories.files.digests)


def _spread(transcripts: list[Transcript], count: int) -> list[Transcript]:
    """One of each group in turn, since the tests count groups."""
    seen, ranked = Counter[str](), []
    for each in random.Random(0).sample(transcripts, len(transcripts)):
        seen[each.group] += 1
        ranked.append((seen[each.group], each))
    return [each for _, each in sorted(ranked, key=lambda pair: pair[0])[:count]]
