"""The accuracy of DPO's implicit reward, beside what the untuned model and rules without a model achieve."""

from collections.abc import Sequence

from datamodules.text.pairs import SIDES, Preference
from modules.dpo.objective import Objective, PairScores
from modules.evaluation import mean_with_interval
from modules.reward.scoring import score_pairs, score_rules


def score_preferences(
    objective: Objective, scores: PairScores, pairs: Sequence[Preference], known: Sequence[Preference]
) -> dict[str, float]:
    """Return the metrics of a reward model for the implicit reward, and those of the likelihoods themselves.

    The untuned model's implicit reward is 0 everywhere, so its control is which reply it finds likelier.
    """
    metrics = score_pairs(objective.rewards(scores), pairs, known) | {"loss": objective.loss(scores).mean.item()}
    likelihoods = {
        "likelier": scores.log_probs,
        "control/untuned": scores.reference_log_probs,
        "control/untuned_per_token": scores.reference_log_probs / scores.lengths,
    }
    metrics |= score_rules({name: sides[:, 0] - sides[:, 1] for name, sides in likelihoods.items()}, pairs)
    groups = [pair.opening for pair in pairs]
    for column, side in enumerate(SIDES):
        now = scores.log_probs[:, column]
        start = scores.reference_log_probs[:, column]
        metrics |= {f"{side}/log_prob": now.mean().item(), f"{side}/log_prob_start": start.mean().item()}
        metrics |= mean_with_interval(f"{side}/log_prob_change", (now - start).tolist(), groups)
    return metrics
