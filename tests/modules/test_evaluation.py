import numpy as np
import pytest
from scipy.stats import binomtest

from datamodules.tom import Question, Scene
from modules.costom import Answered
from modules.costom.scoring import score_answers
from modules.evaluation import guess_by_majority, guess_from_words, measure_accuracy


@pytest.mark.parametrize(("hits", "n"), [(0, 7), (3, 10), (40, 41), (5, 5)])
@pytest.mark.parametrize("copies", [1, 4])
def test_the_interval_is_wilsons_and_copies_within_a_group_do_not_narrow_it(hits, n, copies):
    found = measure_accuracy([k < hits for k in range(n)] * copies, list(range(n)) * copies)
    assert (found.low, found.high) == pytest.approx(tuple(binomtest(hits, n).proportion_ci(method="wilson")))
    assert (found.value, found.n) == (hits / n, n * copies)


def test_the_interval_covers_the_truth_on_grouped_data():
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(400):
        correct = rng.random((60, 10)) < rng.beta(1, 2, (60, 1))
        found = measure_accuracy(correct.ravel().tolist(), np.repeat(range(60), 10).tolist())
        covered += found.low <= 1 / 3 <= found.high
    assert 0.92 <= covered / 400 <= 0.98


def test_the_majority_is_per_question_and_among_the_choices():
    known = [(["q", "any"], "a")] * 2 + [(["q", "any"], "b")] + [(["r", "any"], "c")] * 3
    asked = [(["q", "any"], ()), (["q", "any"], ("c", "b")), (["new", "any"], ()), (["q", "any"], ("x", "y"))]
    assert guess_by_majority(known, asked) == ["a", "b", "c", "x"]


def test_counting_words_finds_an_answer_that_words_give_away():
    known = [("we saw the lake", "wet"), ("we saw the hill", "dry")] * 5
    assert guess_from_words(known, [("hill ahead", ("wet", "dry")), ("the lake", ())]) == ["dry", "wet"]


def test_the_majority_at_a_turn_follows_the_dialogues_length():
    def scene(turns, answer):
        return Scene("1", ("Bob: So.",) * turns, (Question("Wants?", answer),), "here")

    late = scene(4, "food")
    answered = Answered(late, late.questions[0], "food")
    score_answers([answered], [scene(2, "unknown"), scene(2, "unknown"), late])
    assert answered.controls == {"majority": "unknown", "majority_at_turn": "food"}


def test_results_match_a_case_worked_out_on_paper():
    desire = Question("Wants?", "food water firewood", kind="desire", agent="agent_1")
    belief = Question("Thinks?", "lake", ("lake", "hill"), "belief", "agent_2")
    scene = Scene("1", ("Alice: Hi.",), (desire, belief), "here")
    answers = [
        Answered(scene, desire, "food water firewood", controls={"swapped": "no"}),
        Answered(scene, desire, "food firewood water", controls={"swapped": "no"}),  # one slot of three is not enough
        Answered(scene, desire, "food [unfinished]", unfinished=True, controls={"swapped": "no"}),
        Answered(scene, belief, "lake", controls={"swapped": "lake"}),
    ]
    training = [Scene("2", (), (desire, Question("Thinks?", "hill")), "there")]
    results = score_answers(answers, training).results("test")
    expected = {
        "test/accuracy": 1 / 2,
        "test/n": 4,
        "test/unfinished": 1 / 4,
        "test/control/majority": 3 / 4,
        "test/control/swapped": 1 / 4,
        "test/desire/accuracy": 1 / 3,
        "test/desire/agent_1/control/majority": 1,
        "test/belief/control/majority": 0,
        "test/belief/chance": 1 / 2,
    }
    assert {key: results[key] for key in expected} == expected
