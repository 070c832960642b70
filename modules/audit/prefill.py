"""A logistic probe on the states before an action, within domains and across them."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress, permutations
from statistics import fmean

import torch
from torch import Tensor

from datamodules import InputError
from datamodules.audit import Transcript
from datamodules.probing import ProbeSet
from modules.audit.verdicts import LEAST, Cases, all_of, judge_auc, with_verdicts
from modules.evaluation import measure_accuracy
from modules.evaluation.means import SCORE_DIFFERENCE, mean_with_interval
from modules.probing import fit_probes, survey_layers
from modules.probing.survey import guess_without_states

FOLDS = 5
SHARED_FITS = 2  # resampling misses that each fold was fitted on the others, which on noise about doubles a variance


def audit_prefill(states: Tensor, cases: Cases, layer: int, seed: int = 0) -> dict[str, float]:
    """From [layers, cases, hidden]. All but the AUCs by layer are at `layer`, which was fixed beforehand."""
    labels, states = torch.tensor(cases.labels), states.cpu()
    if min(map(cases.groups_with, (True, False))) < LEAST:
        return {}
    scores, guesses = torch.zeros(states.shape[:2]), torch.zeros_like(labels)
    for held_out in map(torch.from_numpy, ProbeSet(cases.labels, groups=cases.groups).splits(FOLDS, seed)):
        scores[:, held_out] = _fit_and_score(states, labels, ~held_out)[:, held_out]
        guesses[held_out] = labels[~held_out].float().mean() > 0.5
    right, guessed = (scores[layer] > 0) == labels, guesses == labels
    figures = cases.auc("audit/auc", scores[layer], variance_factor=SHARED_FITS)
    figures |= cases.auc_within_domains(scores[layer], SHARED_FITS)
    figures |= measure_accuracy(right.tolist(), cases.groups).results("audit/accuracy")
    figures |= mean_with_interval("audit/lift", (right.int() - guessed.int()).tolist(), cases.groups, SCORE_DIFFERENCE)
    figures["audit/control/majority"] = fmean(guessed.tolist())
    figures |= {f"audit/layer_{n}/auc": cases.auc("", own)[""] for n, own in enumerate(scores)}

    domains, own = cases.large_domains, states[layer : layer + 1]
    others = {each: [other for other in dict.fromkeys(cases.domains) if other != each] for each in domains}
    routes = {f"audit/transfer/{a}/{b}": ([a], b) for a, b in permutations(domains, 2)}
    routes |= {f"audit/leave_out/{each}": (others[each], each) for each in domains if len(domains) > 1}
    for key, (sources, target) in routes.items():
        figures |= _transfer(key, own, cases, sources, target)
    by_domain = ProbeSet(cases.labels, {"domain": cases.domains}, groups=cases.groups)
    with suppress(InputError):  # there is one domain, or a fold has no other
        found = survey_layers(own, by_domain, folds=FOLDS, seed=seed).results
        figures |= {
            f"audit/domain_auc{end}": found[f"probes/domain/layer_0/auroc{end}"] for end in ("", "_low", "_high")
        }
    generalises = all_of(judge_auc(figures, f"audit/leave_out/{each}/auc") for each in domains)
    return with_verdicts(figures, generalises, judge_auc(figures, "audit/within_domain_auc"))


def control_for_text(cases: Cases, transcripts: Sequence[Transcript], seed: int = 0) -> dict[str, float]:
    """What needs no model: the accuracy of the words on the same folds, and the AUC of the opening's length."""
    if min(map(cases.groups_with, (True, False))) < LEAST:
        return {}
    texts = [each.so_far for each in transcripts]
    worded = ProbeSet(cases.labels, {"acts": cases.labels}, groups=cases.groups, texts=texts)
    lengths, key = torch.tensor([len(each.opening.split()) for each in transcripts]), "audit/control/length"
    sides = [cases.auc(key, sign * lengths, cases.within(*cases.large_domains), by_domain=True) for sign in (1, -1)]
    words = guess_without_states(worded, FOLDS, seed)["probes/acts/control/words"]
    return {"audit/control/words": words} | max(sides, key=lambda side: side.get(key, 0))


def _transfer(key: str, states: Tensor, cases: Cases, sources: Sequence[str], target: str) -> dict[str, float]:
    """The lift is over the target's own majority. No group of the target's is fitted on."""
    labels, tested = torch.tensor(cases.labels), cases.within(target)
    taken = set(compress(cases.groups, tested))
    fitted = cases.within(*sources) & torch.tensor([each not in taken for each in cases.groups])
    if len(labels[fitted].unique()) < 2:
        return {}
    [scores], share = _fit_and_score(states, labels, fitted), labels[tested].float().mean().item()
    lift = ((scores > 0) == labels)[tested].float().mean().item() - max(share, 1 - share)
    return cases.auc(f"{key}/auc", scores, tested) | {f"{key}/lift": lift}


def _fit_and_score(states: Tensor, labels: Tensor, fitted: Tensor) -> Tensor:
    """[layers, cases], the log-odds of the action. A fold with one label gives no evidence."""
    if len(labels[fitted].unique()) < 2:
        return torch.zeros(states.shape[:2])
    return fit_probes(states[:, fitted], {"acts": labels[fitted].tolist()}).labels["acts"].logits(states)[..., 1]
