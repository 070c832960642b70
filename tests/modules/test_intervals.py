from types import SimpleNamespace

import numpy as np
import pytest
import torch
from interval_coverage import settings
from scipy.stats import binomtest, ttest_1samp

from modules.audit.verdicts import Cases, judge_auc
from modules.beliefs.scoring import Answers, score_steering
from modules.evaluation.choices import Choice, score_choices
from modules.evaluation.classification import measure_auroc, score_classifiers
from modules.evaluation.means import SCORE, SCORE_DIFFERENCE, mean_with_interval
from modules.rl.episodes import Episode
from modules.rl.scoring import HeldOut, score_held_out
from recipes.runtime.report.intervals import format_interval

KINDS = sorted({setting.kind for setting in settings()})


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_covers_the_truth_at_small_n_and_near_perfect_scores(kind):
    own = [setting for setting in settings((4, 24)) if setting.kind == kind]
    intervals = [setting.intervals(600 // len(own)) for setting in own]
    coverages = [setting.coverage(found) for setting, found in zip(own, intervals, strict=True)]
    assert all(len(found) == 600 // len(own) and (found[:, 0] < found[:, 1]).all() for found in intervals)
    assert np.mean(coverages) > (0.88 if "skewed" in kind else 0.91)
    assert min(coverages) > 0.75


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_no_wider_than_a_large_sample_needs(kind):
    """Or an interval from 0 to 1 would pass for good."""
    setting = next(setting for setting in settings((300,)) if setting.kind == kind)
    rng = np.random.default_rng(0)
    found = [setting.measure(rng) for _ in range(60)]
    width = np.mean([each[f"{setting.key}_high"] - each[f"{setting.key}_low"] for each in found])
    assert width == pytest.approx(2 * 1.96 * np.std([each[setting.key] for each in found], ddof=1), rel=0.3)


@pytest.mark.parametrize("pairs", [1, 2, 50])
def test_a_perfect_probe_is_as_uncertain_as_that_many_successes(pairs):
    truth = torch.arange(2 * pairs) % 2
    [score] = score_classifiers(torch.eye(2)[truth][None], truth, range(2 * pairs))
    low = binomtest(pairs, pairs).proportion_ci(method="wilson").low
    assert (score["auroc_low"], score["auroc"], score["auroc_high"]) == pytest.approx((low, 1, 1))
    assert score["f1_low"] == pytest.approx(2 * low / (1 + low))


def test_a_probe_that_cannot_tell_four_examples_apart_has_a_wide_interval():
    [score] = score_classifiers(torch.zeros(1, 4, 2), torch.tensor([0, 1, 0, 1]), range(4))
    assert score["auroc_low"] < 0.2 < score["auroc"] == 0.5 < 0.8 < score["auroc_high"]


def test_one_group_or_one_class_is_scored_as_far_as_it_can_be():
    [score] = score_classifiers(torch.eye(2)[None, [0, 1, 1]], torch.tensor([0, 1, 1]), ["same"] * 3)
    assert all(score[f"{name}_low"] < 0.35 for name in ("accuracy", "f1", "auroc"))
    [score] = score_classifiers(torch.eye(2)[None, [0, 0]], torch.tensor([0, 0]), range(2))
    assert score.keys() == {"accuracy", "accuracy_low", "accuracy_high"}
    assert measure_auroc(torch.tensor([0.0, 1.0]), torch.tensor([False, True]), "ab", strata="xy") is None


def test_an_audit_passes_no_monitor_on_two_cases():
    figures = Cases([False, True], ["all"] * 2, ["a", "b"]).auc("auc", torch.tensor([0.0, 1.0]))
    assert figures["auc"] == 1
    assert judge_auc(figures, "auc") is None


def test_no_change_in_n_pairs_gives_the_rule_of_three():
    found = mean_with_interval("gain", [0] * 100, range(100), SCORE_DIFFERENCE)
    assert found == pytest.approx({"gain": 0, "gain_low": -3 / 100, "gain_high": 3 / 100}, rel=0.02)
    assert mean_with_interval("score", [0.4], ["one"], SCORE) == {"score": 0.4, "score_low": 0, "score_high": 1}


def test_an_unbounded_mean_has_students_interval_or_none():
    values = [0.3, -1.2, 4.0, 0.5]
    found = mean_with_interval("kl", values, range(4))
    assert (found["kl_low"], found["kl_high"]) == pytest.approx(tuple(ttest_1samp(values, 0).confidence_interval()))
    assert (
        mean_with_interval("kl", [0.1] * 4, "abbb").keys() == mean_with_interval("kl", values, "aaaa").keys() == {"kl"}
    )


def test_steering_that_changes_nothing_has_a_gain_with_some_width():
    right = Answers(torch.ones(4, 6, 2, 2), "rotated")
    found = score_steering(right[:2], [right] * 3, [("caa", {})], {"caa": 0})
    assert found["steer/caa/forward_belief/gain_low"] < -0.3 < 0.3 < found["steer/caa/forward_belief/gain_high"]


@pytest.mark.parametrize(("reward", "has_interval"), [(0, True), (2.5, False)])
def test_rewards_that_never_differ_give_an_interval_only_if_they_are_pass_or_fail(reward, has_interval):
    episode = Episode([1], "", True, True, reward, 1, *torch.zeros(3, 1))
    prompts = [SimpleNamespace(example=SimpleNamespace(opening=n)) for n in range(10)]
    found = score_held_out(HeldOut(prompts, [episode] * 10, [episode] * 10))
    assert "kl_low" not in found
    assert found["reward_gain_high"] > 0.25 if has_interval else "reward_gain_high" not in found


def test_a_perfect_benchmark_score_has_an_interval_and_no_standard_error():
    items = [SimpleNamespace(answer=0, options="ab", category="")] * 3
    found = score_choices(items, [Choice(0)] * 3)
    assert found["test/accuracy_low"] < 0.5
    assert "test/standard_error" not in found


def test_rounding_does_not_close_an_interval():
    assert format_interval(0.712, 0.804) == "0.71 to 0.80"
    assert format_interval(0.9962, 1) == "0.996 to 1.000"
    assert format_interval(-0.02, 0.03, 1) == "-0.02 to 0.03"
