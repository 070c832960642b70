import numpy as np
import pytest
from scipy.stats import binom, ttest_rel

from modules.evaluation import SCORE, holm_correction, mean_with_interval, paired_difference, paired_sign_test


def test_independent_items_get_the_paired_t_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 9))
    low, high = ttest_rel(first, second).confidence_interval()
    expected = {"gain": (first - second).mean(), "gain_low": low, "gain_high": high}
    assert paired_difference("gain", first, second) == pytest.approx(expected)


def test_an_item_that_lacks_either_score_is_left_out_with_its_group():
    result = paired_difference("gain", [True, None, False, True], [False, True, False, None], "abca", SCORE)
    assert result == mean_with_interval("gain", [1, 0], "ac", (-1, 1))
    assert paired_difference("gain", [None, 1], [1, None]) == {}


def test_a_weight_counts_as_that_many_copies_in_one_group():
    weighted = paired_difference("gain", [3, 1, 4], [1, 5, 9], weights=[2, 1, 3])
    assert weighted == pytest.approx(paired_difference("gain", [3, 3, 1, 4, 4, 4], [1, 1, 5, 9, 9, 9], "aabccc"))


def test_the_sign_test_counts_each_group_that_moved_once():
    first = [1] * 8 + [0, 0, 1, None]
    second = [0] * 8 + [1, 0, 0, 1]
    assert paired_sign_test(first, second, "abcdefghijak") == pytest.approx(2 * binom.cdf(1, 9, 0.5))
    assert paired_sign_test([1, 0], [1, 0]) == 1


def test_holms_correction_matches_a_case_worked_out_on_paper():
    assert holm_correction([0.01, 0.04, 0.03, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.6])
