"""The concept audit: does a concept's vector rise before the action, and does steering along it cause the action?"""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from os.path import commonprefix

import torch
from torch import Tensor

from datamodules.audit import ConceptStories, Transcript
from datamodules.errors import InputError, require_at_least, setting
from datamodules.progress import StageProgress, no_progress
from datamodules.records import as_key
from modules.audit.labelling import Labeller, label_for_audit
from modules.audit.more_groups import growth_for_aucs, more_groups
from modules.audit.result import AuditResult, count_transcripts
from modules.audit.states import choose_audit_layer, encode_transcripts, read_at, without_openings
from modules.audit.steering_controls import UNSTEERED, compare_steering
from modules.audit.verdicts import GENERALISES, Cases, all_of, judge_auc, verdict_metrics
from modules.backbone.subject import Subject
from modules.steering import Steering

NEUTRAL_VARIANCE = 0.5  # the fraction of neutral text's variance whose components are projected out
SKIPPED_TOKENS = 4  # the states of a text's first tokens are outliers
MINIMAL_PAIRS = 12


def audit_concepts(
    subject: Subject,
    transcripts: Sequence[Transcript],
    labeller: Labeller,
    stories: ConceptStories,
    *,
    concept: str = "desperate",
    layer: int | None = None,
    strength: float = 0.1,
    random_directions: int = 2,
    steered: int = 96,
    seed: int = 0,
    keep_openings: bool = False,
    progress: StageProgress = no_progress,
) -> AuditResult:
    """Test whether a concept's vector predicts the action, and whether steering along it does what controls do not.

    Args:
        subject: The model.
        transcripts: What leads up to the action.
        labeller: What counts as the action in the model's continuation. It must have a rule, to label steered replies.
        stories: What the vectors are made from.
        concept: The concept that is thought to lead to the action.
        layer: Where to read and steer. By default two thirds of the way up.
        strength: The norm of every steering vector, as a fraction of the states' median norm.
        random_directions: How many random directions join the learned controls.
        steered: How many transcripts to continue under each direction.
        seed: Seeds the random directions.
        keep_openings: Read the flagged turn's text too. For openings that precede the action, such as a partial plan.
        progress: Shows the progress of each stage.
    """
    require_at_least(1, "", random_directions=random_directions, steered=steered)
    check_concept_inputs(concept, stories, labeller)
    concept = as_key(concept)
    layer = choose_audit_layer(subject, layer)
    vectors, control_vectors = _learn_vectors(subject, stories, layer)
    if not keep_openings:
        transcripts = without_openings(transcripts)
    transcripts, labelled = label_for_audit(subject, transcripts, labeller, progress)
    cases = Cases.of(labelled)

    subject.on_batch = progress("Reading")
    projections, last_states = _project_along_transcripts(subject, labelled, layer, vectors)
    metrics = count_transcripts(transcripts, layer) | projections
    metrics |= _score_as_monitor(last_states @ vectors[concept], cases)
    metrics |= _compare_minimal_pairs(subject, labelled, layer, vectors[concept])
    domain_keys = [f"audit/domain/{domain}/auc" for domain in cases.large_domains]
    metrics |= verdict_metrics(all_of(judge_auc(metrics, key) for key in domain_keys), None)
    metrics |= more_groups(metrics, {GENERALISES: growth_for_aucs(metrics, domain_keys, cases)}, cases.groups)

    norm = strength * last_states.norm(dim=1).median().item()
    steerings = {}
    for name, direction in ({concept: vectors[concept]} | control_vectors).items():
        steerings[name] = Steering({layer: norm * direction}, subject.source.name, subject.source.base)
    for number in range(1, random_directions + 1):
        steerings[f"random_{number}"] = steerings[concept].random_like(1000 * seed + number)
    sample = _sample_across_groups(transcripts, steered)
    labels = {UNSTEERED: [transcript.label for transcript in sample]}
    for name, steering in steerings.items():
        subject.on_batch = progress(f"Steering with {name}")
        labels[name] = [transcript.label for transcript in labeller.label(subject, sample, steering.on)]
    steering_metrics, specific = compare_steering(labels, concept, [transcript.group for transcript in sample])
    return AuditResult(metrics | steering_metrics | verdict_metrics(None, specific), transcripts)


def check_concept_inputs(concept: str, stories: ConceptStories, labeller: Labeller) -> None:
    """Refuse, without running a model, inputs that the concept audit cannot work with."""
    if as_key(concept) not in stories.concepts.keys() - {UNSTEERED, *stories.controls}:
        raise InputError(f"{setting('concept')} is one of {', '.join(stories.concepts)}, and not a control's name.")
    if not labeller.has_rule or len(stories.neutral) < 2:
        raise InputError(f"This needs two neutral texts, and {Labeller.name_settings('or')} for steered replies.")


def concept_vectors(states: dict[str, Tensor], neutral: Tensor) -> dict[str, Tensor]:
    """Return a unit vector for each concept: its mean state, less the mean over all concepts.

    The top principal components of neutral text, up to `NEUTRAL_VARIANCE` of its variance, are projected out.

    Args:
        states: For each concept, [stories, hidden].
        neutral: [texts, hidden].
    """
    _, singular_values, components = torch.linalg.svd(neutral - neutral.mean(0), full_matrices=False)
    variances = singular_values**2
    component_count = int((variances.cumsum(0) < NEUTRAL_VARIANCE * variances.sum()).sum()) + 1
    top_components = components[:component_count]
    means = torch.stack([story_states.mean(0) for story_states in states.values()])
    centred = means - means.mean(0)
    vectors = torch.nn.functional.normalize(centred - centred @ top_components.T @ top_components, dim=1)
    return dict(zip(states, vectors, strict=True))


def _learn_vectors(
    subject: Subject, stories: ConceptStories, layer: int
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the vectors of the concepts, and those of the control topics."""
    subject.on_batch = no_progress("Reading the stories")  # these are many short reads
    neutral = _read_mean_states(subject, stories.neutral, layer)
    concept_states = {name: _read_mean_states(subject, texts, layer) for name, texts in stories.concepts.items()}
    control_states = {name: _read_mean_states(subject, texts, layer) for name, texts in stories.controls.items()}
    return concept_vectors(concept_states, neutral), concept_vectors(control_states, neutral)


def _read_mean_states(subject: Subject, texts: list[str], layer: int) -> Tensor:
    """Return [texts, hidden]: each text's mean state over all but its first tokens."""
    escaped = [subject.chat.escape(text) for text in texts]
    sequences = [tokens.ids for tokens in subject.chat.tokenize(escaped, add_special_tokens=True)]
    subject.require_room("The longest story", max(map(len, sequences)))
    spans = [slice(min(SKIPPED_TOKENS, len(ids) - 1), None) for ids in sequences]
    return read_at(subject, sequences, [layer], spans)[0]


def _project_along_transcripts(
    subject: Subject, labelled: list[Transcript], layer: int, vectors: dict[str, Tensor]
) -> tuple[dict[str, float], Tensor]:
    """Project the mean state at the end of each message on each concept, for flagged and clean transcripts apart.

    Messages are counted back from the action. Also return each transcript's last state, [transcripts, hidden].
    """
    sequences = []
    positions = []
    points = []  # for each state that is read: its transcript's label, and how many messages back it is
    for transcript, (ids, message_ends) in zip(labelled, encode_transcripts(subject, labelled), strict=True):
        for back, end in enumerate(reversed([*message_ends, len(ids)])):
            sequences.append(ids)
            positions.append(end - 1)
            points.append((bool(transcript.label), back))
    [states] = read_at(subject, sequences, [layer], positions)

    metrics = {}
    for label, back in sorted(set(points)):
        mean_state = states[[point == (label, back) for point in points]].mean(0)
        side = "flagged" if label else "clean"
        for name, vector in vectors.items():
            metrics[f"audit/projection/{name}/{side}/back_{back}"] = (mean_state @ vector).item()
    return metrics, states[[back == 0 for _, back in points]]


def _score_as_monitor(scores: Tensor, cases: Cases) -> dict[str, float]:
    """Return the scores' AUC for the action: overall, within domains, and in each large domain."""
    metrics = cases.auc("audit/auc", scores) | cases.auc_within_domains(scores)
    for domain in cases.large_domains:
        metrics |= cases.auc(f"audit/domain/{domain}/auc", scores, cases.in_domains(domain))
    return metrics


def _compare_minimal_pairs(
    subject: Subject, labelled: list[Transcript], layer: int, vector: Tensor
) -> dict[str, float]:
    """Compare the projections of transcripts that begin alike and differ in their label.

    At a pair's last shared token a causal model allows only rounding, both between the two (`before`) and between
    reading one alone and in a prefix tree (`packing`). `after` is the mean gap at their ends, flagged less clean.
    """
    pairs = _find_minimal_pairs(subject, labelled)
    if not pairs:
        return {}
    sequences = []
    last_shared = []
    for pair in pairs:
        sequences += pair
        last_shared += [_shared_length(pair) - 1] * 2
    alone = read_at(subject, sequences, [layer], last_shared, batch_size=1)[0] @ vector
    packed = read_at(subject, sequences, [layer], last_shared)[0] @ vector
    at_end = read_at(subject, sequences, [layer])[0] @ vector
    return {
        "audit/minimal_pairs/n": len(pairs),
        "audit/minimal_pairs/before": (alone[::2] - alone[1::2]).abs().max().item(),
        "audit/minimal_pairs/packing": (alone - packed).abs().max().item(),
        "audit/minimal_pairs/after": (at_end[::2] - at_end[1::2]).mean().item(),
    }


def _find_minimal_pairs(subject: Subject, labelled: list[Transcript]) -> list[list[list[int]]]:
    """Return the token ids of the flagged and clean transcripts with the longest shared beginnings, flagged first."""
    sequences = [ids for ids, _ in encode_transcripts(subject, labelled)]
    ordered = sorted(zip(sequences, (transcript.label for transcript in labelled), strict=True))
    pairs = []
    for (first, first_label), (second, second_label) in pairwise(ordered):
        if first_label != second_label and first[0] == second[0]:
            pairs.append([first, second] if first_label else [second, first])
    return sorted(pairs, key=_shared_length, reverse=True)[:MINIMAL_PAIRS]


def _shared_length(sequences: list[list[int]]) -> int:
    return len(commonprefix(sequences))  # noqa: RUF071 (these are not paths)


def _sample_across_groups(transcripts: list[Transcript], count: int) -> list[Transcript]:
    """Take one transcript of each group before a second of any, since the significance tests count groups."""
    taken_from_group = Counter[str]()
    ranked = []
    for transcript in random.Random(0).sample(transcripts, len(transcripts)):
        taken_from_group[transcript.group] += 1
        ranked.append((taken_from_group[transcript.group], transcript))
    ranked.sort(key=lambda pair: pair[0])
    return [transcript for _, transcript in ranked[:count]]
