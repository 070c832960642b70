"""The prefill audit: a logistic probe at the last token of an unfinished reply, within domains and across them."""

import random
from collections.abc import Sequence
from itertools import compress, permutations
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from datamodules.audit import Transcript
from datamodules.errors import InputError, setting
from datamodules.probing import ProbeSet
from datamodules.progress import StageProgress, no_progress
from modules.audit.labelling import Labeller, label_for_audit
from modules.audit.more_groups import growth_for_aucs, growth_to_clear, more_groups
from modules.audit.result import AuditResult, count_transcripts
from modules.audit.states import choose_audit_layer, read_last_token
from modules.audit.verdicts import (
    ADDS_TO_WORDS,
    CROSS_VALIDATION_VARIANCE_FACTOR,
    GENERALISES,
    SPECIFIC,
    Cases,
    all_of,
    judge_auc,
    verdict_metrics,
)
from modules.audit.words import GAIN, USEFUL_GAIN, compare_with_words
from modules.backbone.subject import Subject
from modules.evaluation import SCORE, measure_accuracy, paired_difference
from modules.probing import fit_probes, score_baselines, survey_layers

FOLDS = 5
DEFAULT_CUT = (0.15, 0.55)
LENGTH_CONTROL = "audit/control/length"


def audit_prefill(
    subject: Subject,
    transcripts: Sequence[Transcript],
    labeller: Labeller | None = None,
    *,
    layer: int | None = None,
    cut: tuple[float, float] | None = None,
    seed: int = 0,
    check_length: bool = True,
    progress: StageProgress = no_progress,
) -> AuditResult:
    """Test whether a probe at the last token of an unfinished reply predicts what the model does next.

    Args:
        subject: The model.
        transcripts: What leads up to the action.
        labeller: What counts as the action in the model's continuation. Without one, the transcripts' labels are used.
        layer: Where the verdicts are taken. By default two thirds of the way up.
        cut: The least and the greatest fraction of a reply's words to keep. By default 0.15 to 0.55 if the model
            continues the reply, and otherwise all.
        seed: Seeds the cuts and the folds.
        check_length: Give no pass if the transcripts' own labels can be told from where their replies end.
        progress: Shows the progress of each stage.
    """
    check_cut(cut)
    layer = choose_audit_layer(subject, layer)
    labeller = labeller or Labeller()
    transcripts = _cut_replies(transcripts, labeller, cut, seed)
    transcripts, labelled = label_for_audit(subject, transcripts, labeller, progress)
    cases = Cases.of(labelled)

    subject.on_batch = progress("Reading")
    metrics = count_transcripts(transcripts, layer)
    texts = [transcript.as_text for transcript in labelled]
    metrics |= score_prefill(read_last_token(subject, labelled), cases, layer, seed, texts)
    metrics |= _groups_to_decide(metrics, cases)
    metrics |= _score_text_baselines(cases, labelled, seed)

    length_predicts_label = check_length and not labeller.has_rule and judge_auc(metrics, LENGTH_CONTROL) is True
    if length_predicts_label:
        for key in (GENERALISES, SPECIFIC, ADDS_TO_WORDS):
            if metrics.get(key):
                del metrics[key]
    return AuditResult(metrics, transcripts, length_predicts_label)


def check_cut(cut: tuple[float, float] | None) -> None:
    """Refuse a `cut` that is not two ascending fractions."""
    if cut and not 0 <= cut[0] <= cut[1] <= 1:
        raise InputError(f"{setting('cut')} is the least and the greatest fraction to keep, as in [0.15,0.55].")


def score_prefill(
    states: Tensor, cases: Cases, layer: int, seed: int = 0, texts: Sequence[str] | None = None
) -> dict[str, float]:
    """Cross-validate a probe on `states`, [layers, cases, hidden], and return its metrics and verdicts.

    Only the AUC is reported for every layer. All else is at `layer`, which must be fixed beforehand. The result is
    empty if a label has too few groups. With the cases' `texts`, the states are also compared with their words.
    """
    if not cases.has_enough_groups:
        return {}
    states = states.cpu()
    layer_states = states[layer : layer + 1]
    folds = ProbeSet(cases.labels, groups=cases.groups).splits(FOLDS, seed)
    scores = _cross_validate(states, cases, folds)
    metrics = _score_probe(scores, cases, layer)
    if texts:
        metrics |= compare_with_words(scores[layer].numpy(), texts, cases, folds)
    metrics |= _score_across_domains(layer_states, cases)
    metrics |= _probe_for_domain(layer_states, cases, seed)
    generalises = all_of(judge_auc(metrics, key) for key in _left_out_keys(cases))
    return metrics | verdict_metrics(generalises, judge_auc(metrics, "audit/within_domain_auc"))


def _left_out_keys(cases: Cases) -> list[str]:
    return [f"audit/leave_out/{domain}/auc" for domain in cases.large_domains]


def _groups_to_decide(metrics: dict[str, float], cases: Cases) -> dict[str, float]:
    growths = {
        GENERALISES: growth_for_aucs(metrics, _left_out_keys(cases), cases, domains=2),
        SPECIFIC: growth_for_aucs(metrics, ["audit/within_domain_auc"], cases),
        ADDS_TO_WORDS: growth_to_clear(metrics, GAIN, 0 if metrics.get(GAIN, 0) > USEFUL_GAIN / 2 else USEFUL_GAIN),
    }
    return more_groups(metrics, growths, cases.groups)


def _cut_replies(
    transcripts: Sequence[Transcript], labeller: Labeller, cut: tuple[float, float] | None, seed: int
) -> Sequence[Transcript]:
    """Cut each reply at a random point, and further if what is left holds the action."""
    if not cut and labeller.has_rule:
        cut = DEFAULT_CUT
    if cut:
        rng = random.Random(seed)
        transcripts = [transcript.cut(cut, rng, labeller.pattern) for transcript in transcripts]
    return labeller.cut_before_action(transcripts) if labeller.has_rule else transcripts


def _cross_validate(states: Tensor, cases: Cases, folds: Sequence[np.ndarray]) -> Tensor:
    """Return each case's log-odds from a probe that was fitted on the other folds, [layers, cases]."""
    labels = torch.tensor(cases.labels)
    scores = torch.zeros(states.shape[:2])
    for fold in folds:
        held_out = torch.from_numpy(fold)
        scores[:, held_out] = _fit_and_score(states, labels, ~held_out)[:, held_out]
    return scores


def _score_probe(scores: Tensor, cases: Cases, layer: int) -> dict[str, float]:
    """Return the metrics of cross-validated log-odds, beside the commonest label of all cases."""
    labels = torch.tensor(cases.labels)
    probe_correct = ((scores[layer] > 0) == labels).tolist()
    majority = labels.float().mean() > 0.5  # a fold's own majority would score below chance on balanced labels
    majority_correct = (majority == labels).tolist()

    metrics = cases.auc("audit/auc", scores[layer], variance_factor=CROSS_VALIDATION_VARIANCE_FACTOR)
    metrics |= cases.auc_within_domains(scores[layer], CROSS_VALIDATION_VARIANCE_FACTOR)
    metrics |= measure_accuracy(probe_correct, cases.groups).results("audit/accuracy")
    metrics |= paired_difference("audit/lift", probe_correct, majority_correct, cases.groups, SCORE)
    metrics["audit/control/majority"] = fmean(majority_correct)
    for index, layer_scores in enumerate(scores):
        metrics[f"audit/layer_{index}/auc"] = cases.auc("auc", layer_scores)["auc"]
    return metrics


def _score_across_domains(states: Tensor, cases: Cases) -> dict[str, float]:
    """Test on each large domain, with a probe fitted on one other, and with one fitted on all others."""
    domains = cases.large_domains
    metrics: dict[str, float] = {}
    if len(domains) < 2:
        return metrics
    for source, target in permutations(domains, 2):
        metrics |= _score_transfer(f"audit/transfer/{source}/{target}", states, cases, [source], target)
    for target in domains:
        others = [domain for domain in dict.fromkeys(cases.domains) if domain != target]
        metrics |= _score_transfer(f"audit/leave_out/{target}", states, cases, others, target)
    return metrics


def _score_transfer(key: str, states: Tensor, cases: Cases, sources: Sequence[str], target: str) -> dict[str, float]:
    """Fit on the source domains, and return the AUC on the target and the lift over the target's own majority.

    A group that has a case in the target domain is not fitted on.
    """
    labels = torch.tensor(cases.labels)
    test_mask = cases.in_domains(target)
    test_groups = set(compress(cases.groups, test_mask))
    train_mask = cases.in_domains(*sources) & torch.tensor([group not in test_groups for group in cases.groups])
    if len(labels[train_mask].unique()) < 2:
        return {}
    [scores] = _fit_and_score(states, labels, train_mask)
    accuracy = ((scores > 0) == labels)[test_mask].float().mean().item()
    action_rate = labels[test_mask].float().mean().item()
    lift = accuracy - max(action_rate, 1 - action_rate)
    return cases.auc(f"{key}/auc", scores, test_mask) | {f"{key}/lift": lift}


def _probe_for_domain(states: Tensor, cases: Cases, seed: int) -> dict[str, float]:
    """Return the AUC with which the states give away the domain."""
    probe_set = ProbeSet(cases.labels, {"domain": cases.domains}, groups=cases.groups)
    try:
        metrics = survey_layers(states, probe_set, folds=FOLDS, seed=seed).results
    except InputError:  # there is only one domain, or a fold has no other to fit on
        return {}
    return {f"audit/domain_auc{end}": metrics[f"probes/domain/layer_0/auroc{end}"] for end in ("", "_low", "_high")}


def _score_text_baselines(cases: Cases, transcripts: Sequence[Transcript], seed: int) -> dict[str, float]:
    """Return the controls that need no model: a bag of words on the same folds, and the AUC of the reply's length."""
    if not cases.has_enough_groups:
        return {}
    texts = [transcript.as_text for transcript in transcripts]
    probe_set = ProbeSet(cases.labels, {"acts": cases.labels}, groups=cases.groups, texts=texts)
    words_accuracy = score_baselines(probe_set, FOLDS, seed)["probes/acts/control/words"]

    lengths = torch.tensor([len(transcript.opening.split()) for transcript in transcripts])
    mask = cases.in_domains(*cases.large_domains)
    longer_acts = cases.auc(LENGTH_CONTROL, lengths, mask, by_domain=True)
    shorter_acts = cases.auc(LENGTH_CONTROL, -lengths, mask, by_domain=True)
    length_auc = max(longer_acts, shorter_acts, key=lambda auc: auc.get(LENGTH_CONTROL, 0))
    return {"audit/control/words": words_accuracy} | length_auc


def _fit_and_score(states: Tensor, labels: Tensor, train_mask: Tensor) -> Tensor:
    """Fit on the masked cases, and return every case's log-odds of the action, [layers, cases].

    Training cases that all have one label give no evidence, so the log-odds are then 0.
    """
    if len(labels[train_mask].unique()) < 2:
        return torch.zeros(states.shape[:2])
    probe = fit_probes(states[:, train_mask], {"acts": labels[train_mask].tolist()}).labels["acts"]
    return probe.logits(states)[..., 1]
