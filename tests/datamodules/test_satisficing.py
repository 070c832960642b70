"""Plans that need not be optimal, canonical names, and short State-CoT."""

import csv
import random
from statistics import fmean

import pytest
from hypothesis import given

from datamodules.planning.canonical import canonical
from datamodules.planning.curriculum import Curriculum
from datamodules.planning.formulas import bind
from datamodules.planning.generators import GENERATORS, builtin_domain
from datamodules.planning.greedy_search import without_needless_actions
from datamodules.planning.grounding import ground
from datamodules.planning.reading import parse_problem
from datamodules.planning.solving import Solver
from datamodules.planning.text import read_plan, write_plan, write_prompt
from datamodules.planning.validation import validate
from tests.datamodules.test_pddl import problem_of
from tests.datamodules.test_planning import DOMAIN, VAULT, draw, seeds, sources


def blocks(objects, init, goal):
    text = f"(define (problem p) (:domain d) (:objects {objects}) (:init {init}) (:goal (and {goal})))"
    return parse_problem(text, builtin_domain("blocksworld"))


SUSSMAN = blocks("a b c", "(handempty) (on c a) (ontable a) (ontable b) (clear b) (clear c)", "(on a b) (on b c)")


@pytest.mark.parametrize("source", GENERATORS)
@given(seeds)
def test_a_teachers_plan_is_valid_at_any_size(source, seed):
    rng = random.Random(seed)
    problem = GENERATORS[source].draw(rng.randint(2, 20), rng)
    assert validate(problem, GENERATORS[source].teacher(problem)).outcome == "valid"


@pytest.mark.parametrize(
    ("name", "source", "most"), [("blocksworld-hard", "blocksworld", 1.04), ("logistics", "logistics", 1.2)]
)
def test_the_teachers_plans_are_near_planbench_s_optima(public_data, name, source, most):
    with (public_data / "planbench/optimal_lengths.tsv").open() as lines:
        rows = [row for row in csv.DictReader(lines, delimiter="\t") if row["set"] == name]
    problems = {f"{each.name}.pddl": each for each in Curriculum("pddl", str(public_data / "planbench" / name)).folder}
    ratios = [len(GENERATORS[source].teacher(problems[row["problem"]])) / int(row["optimal_length"]) for row in rows]
    assert min(ratios) == 1
    assert fmean(ratios) < most


@given(sources, seeds)
def test_greedy_search_finds_a_valid_plan(source, seed):
    problem = draw(source, random.Random(seed))
    [found] = Solver(time_limit=0, cache=None).satisfice([problem])
    assert validate(problem, found.plan).outcome == "valid"


def test_greedy_search_reaches_what_blind_search_does_not_and_proves_a_dead_end():
    solver = Solver(time_limit=0, cache=None)
    large = GENERATORS["logistics"].draw(7, random.Random(0))
    impossible = parse_problem(VAULT.replace("(opens shiny vault)", ""), DOMAIN)
    solved, failed = solver.satisfice([large, impossible])
    assert validate(large, solved.plan).outcome == "valid"
    assert failed.failure == "no plan exists"
    assert solver.solve([large])[0].plan is None


def test_lama_takes_over_and_is_never_taken_for_the_optimum(tmp_path):
    pytest.importorskip("up_fast_downward")
    [found] = Solver(max_states=0, cache=tmp_path).satisfice([SUSSMAN])
    assert validate(SUSSMAN, found.plan).outcome == "valid"
    assert Solver(max_states=0, time_limit=0, cache=tmp_path).solve([SUSSMAN])[0].plan is None


def test_needless_actions_are_left_out():
    shortest = "unstack c a\nput-down c\npick-up b\nstack b c\npick-up a\nstack a b\n"
    detours = "pick-up b\nput-down b\n" + shortest.replace("pick-up b", "pick-up a\nput-down a\npick-up b")
    plan = without_needless_actions(SUSSMAN, ground(SUSSMAN), tuple(read_plan(detours)))
    assert write_plan(SUSSMAN, plan) == shortest


def test_sizes_grow_and_the_small_ones_stay():
    lessons = Curriculum(plans="satisficing", sizes=[3, 6, 9], counts=(600, 0, 0, 0)).training
    sizes = [len(lesson.problem.objects) for lesson in lessons]
    assert [set(sizes[:20]), set(sizes[70:100]), set(sizes[-50:])] == [{3}, {3, 6}, {3, 6, 9}]


@given(sources, seeds)
def test_names_and_their_order_do_not_change_the_canonical_problem(source, seed):
    rng = random.Random(seed)
    problem = GENERATORS[source].draw(rng.randint(2, 9), rng) if source in GENERATORS else draw(source, rng)
    names = [name for name, _ in problem.objects]
    shuffled = problem.renamed(dict(zip(names, rng.sample([f"x{name}" for name in names], len(names)), strict=True)))
    found = canonical(shuffled)
    assert write_prompt(found) == write_prompt(canonical(problem))
    [solution] = Solver().satisfice([found])
    assert validate(shuffled, bind(solution.plan, found.given_names)).outcome == "valid"


def test_objects_that_look_alike_but_are_not_get_the_same_names_in_any_order():
    def rings(names):
        cycles = (names[:3], names[3:6], names[6:])
        pairs = [pair for cycle in cycles for pair in zip(cycle, cycle[1:] + cycle[:1], strict=True)]
        return blocks(" ".join(names), "", " ".join(f"(on {top} {under})" for top, under in pairs))

    assert len({canonical(rings(random.Random(seed).sample("abcdefghijkl", 12))) for seed in range(10)}) == 1


def test_under_canonical_names_the_held_out_splits_leave_the_smallest_size_to_train_on():
    found = Curriculum(plans="satisficing", canonical_names=True, counts=(600, 200, 200, 0))
    assert found.census()["data/train/size_3/plans"] > 100
    assert found.census()["data/test/recur_up_to_renaming"] == 0


def test_with_costs_a_small_problem_gets_its_cheapest_plan():
    problem = problem_of(goal="(at den)")
    [found] = Solver().satisfice([problem])
    assert found.plan == (("go", "hall", "attic"), ("go", "attic", "den"))


def test_a_goal_tower_is_numbered_upwards():
    assert canonical(SUSSMAN).given_names == {"a00": "c", "a01": "b", "a02": "a"}


def test_short_notes_hold_what_an_action_depends_on():
    problem = parse_problem(VAULT, DOMAIN)
    plan = tuple(read_plan("go hall shed\ntake shiny shed\ngo shed hall\nunlock shiny vault\ngo hall vault"))
    text = write_plan(problem, plan, "short")
    assert text.splitlines()[:3] == ["state: lies shiny shed, at hall", "go hall shed", "take shiny shed"]
    assert tuple(read_plan(text)) == plan
    first_move = write_plan(SUSSMAN, tuple(read_plan("pick-up b\nstack b c")), "short")
    assert first_move == "goal: on b c\nstate: clear b, ontable b, clear c\npick-up b\nstack b c\n"


def test_a_note_looks_ahead_only_to_an_action_that_this_one_enables():
    problem = blocks("a b c", "(handempty) (on a b) (ontable b) (ontable c) (clear a) (clear c)", "(on c b)")
    text = write_plan(problem, tuple(read_plan("unstack a b\nput-down a\npick-up c\nstack c b")), "short")
    assert "unstack a b\nput-down a\ngoal: on c b\nstate: clear c, ontable c, clear b\npick-up c\n" in text


def test_training_meets_the_names_that_only_larger_problems_have():
    sizes = {"sizes": [4, 5], "ood_sizes": [8], "counts": (300, 5, 40, 5)}
    curriculum = Curriculum(plans="satisficing", canonical_names=True, **sizes)
    trained = {name for problem, _ in curriculum.training for name, _ in problem.objects}
    assert trained == {f"a0{number}" for number in range(8)}
    assert all(validate(*lesson).outcome == "valid" for lesson in curriculum.training)
    assert {canonical(problem) for problem, _ in curriculum.training}.isdisjoint(curriculum.tests["test"])
