import csv
import random
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import InputError
from datamodules.planning.curriculum import Curriculum
from datamodules.planning.generators import GENERATORS, builtin_domain, draw_blocksworld
from datamodules.planning.grounding import ground
from datamodules.planning.reading import parse_domain, parse_problem, read_folder
from datamodules.planning.renaming import Shapes
from datamodules.planning.search import count_states
from datamodules.planning.solving import Solver
from datamodules.planning.text import read_plan, write_plan
from datamodules.planning.validation import apply, validate
from datamodules.planning.walks import walk
from datamodules.records import Files

# Types with a hierarchy, a constant, equality, negative preconditions and goals, and capitals; none of it declared.
DOORS = """; Keys open doors (or not).
(DEFINE (DOMAIN Doors) (:requirements :adl)
  (:types room key - object gold - key) (:constants Hall - room)
  (:predicates (at ?r - room) (lies ?k - key ?r - room) (has ?k - key) (locked ?r - room) (opens ?k - key ?r - room))
  (:action GO :parameters (?a ?b - room)
    :precondition (and (at ?a) (not (= ?a ?b)) (not (locked ?b))) :effect (and (not (at ?a)) (at ?b)))
  (:action take :parameters (?k - key ?r - room)
    :precondition (and (at ?r) (lies ?k ?r)) :effect (and (has ?k) (not (lies ?k ?r))))
  (:action unlock :parameters (?k - key ?r - room)
    :precondition (and (at hall) (has ?k) (opens ?k ?r)) :effect (not (locked ?r)))
  (:action slam :parameters (?r - room) :precondition (and) :effect (locked ?r)))
"""
VAULT = """(define (problem Vault) (:domain DOORS) (:objects Shed vault - room iron - key shiny - gold)
  (:init (AT hall) (locked vault) (lies shiny shed) (lies iron hall) (opens shiny vault))
  (:goal (and (at vault) (not (has iron)))))
"""
seeds = st.integers(0, 10**6)


def draw(source, rng):
    if source == "doors":
        return parse_problem(VAULT, DOMAIN)
    return GENERATORS[source].draw(rng.randint(2, 4) if source == "blocksworld" else 1, rng)


DOMAIN = parse_domain(DOORS)
sources = st.sampled_from([*GENERATORS, "doors"])


def test_a_typed_domain_is_solved_as_worked_out_on_paper():
    [solution] = Solver().solve([parse_problem(VAULT, DOMAIN)])
    steps = "go hall shed, take shiny shed, go shed hall, unlock shiny vault, go hall vault"
    assert ", ".join(map(" ".join, solution.plan)) == steps


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("go hall shed\n(go shed", "malformed"),
        ("fly hall shed", "unknown"),
        ("go hall", "unknown"),
        ("go hall attic", "unknown"),
        ("go hall iron", "unknown"),
        ("go hall hall", "inapplicable"),
        ("go hall vault", "inapplicable"),
        ("take iron hall\nunlock iron vault", "inapplicable"),
        ("go hall shed\nstate: at shed", "goal_unmet"),
    ],
)
def test_failures_are_told_apart(text, outcome):
    assert validate(parse_problem(VAULT, DOMAIN), read_plan(text)).outcome == outcome


@given(sources, seeds, st.sampled_from(["none", "drop", "swap", "insert"]))
def test_the_validator_agrees_with_unified_planning(source, seed, damage):
    from unified_planning.engines import FailedValidationReason, SequentialPlanValidator
    from unified_planning.io import PDDLReader

    rng = random.Random(seed)
    start = draw(source, rng)
    problem, plan = walk(start, ground(start), 8, rng, revisit=False) or (start, ())
    plan, place = list(plan), rng.randrange(len(plan) or 1)
    if damage == "drop":
        del plan[place : place + 1]
    elif damage == "swap":
        plan[place : place + 2] = plan[place : place + 2][::-1]
    elif damage == "insert":
        plan.insert(place, rng.choice(ground(start).actions).atom)

    reader = PDDLReader()
    theirs = reader.parse_problem_string(problem.domain.text, problem.to_pddl())
    steps = reader.parse_plan_string(theirs, "\n".join(f"({' '.join(action)})" for action in plan))
    reasons = {None: "valid", FailedValidationReason.UNSATISFIED_GOALS: "goal_unmet"}
    assert validate(problem, plan).outcome == reasons.get(
        SequentialPlanValidator().validate(theirs, steps).reason, "inapplicable"
    )


@given(sources, seeds, st.booleans(), st.booleans())
def test_every_walk_is_valid_survives_as_text_and_without_revisits_repeats_no_state(source, seed, revisit, state_cot):
    rng = random.Random(seed)
    start = draw(source, rng)
    if found := walk(start, ground(start), 20, rng, revisit=revisit):
        problem, plan = found
        assert validate(problem, read_plan(write_plan(problem, plan, state_cot))).outcome == "valid"
        assert validate(problem, []).outcome == "goal_unmet"
        states = [problem.init]
        for action in plan:
            states.append(apply(problem, states[-1], action))
        assert revisit or len(set(states)) == len(states)


@given(seeds)
def test_equality_up_to_renaming_is_that_of_trying_every_permutation(seed):
    rng = random.Random(seed)
    problems = [draw_blocksworld(3, rng) for _ in range(12)]
    orbits = [
        {each.renamed(dict(zip("abc", order, strict=True))) for order in permutations("abc")} for each in problems
    ]
    assert len(Shapes(problems)) == len(set(map(frozenset, orbits)))
    assert problems[0].renamed({"a": "z", "b": "a", "c": "k"}) in Shapes(problems)


def test_renaming_tells_apart_what_looks_alike_from_each_object():
    def rings(*cycles):
        goal = " ".join(f"(on {a} {b})" for cycle in cycles for a, b in zip(cycle, cycle[1:] + cycle[0], strict=True))
        text = f"(define (problem p) (:domain d) (:objects a b c d e f) (:init) (:goal (and {goal})))"
        return parse_problem(text, builtin_domain("blocksworld"))

    assert rings("adf", "bce") in Shapes([rings("abc", "def")])
    assert rings("abcdef") not in Shapes([rings("abc", "def")])


@pytest.mark.parametrize(
    ("blocks", "arrangements", "with_one_held"), [(3, 13, 3 * 3), (4, 73, 4 * 13), (5, 501, 5 * 73)]
)
def test_blocksworld_has_its_known_number_of_states(blocks, arrangements, with_one_held):
    problem = draw_blocksworld(blocks, random.Random(0))
    assert count_states({ground(problem).encode(problem.init)}, ground(problem), 10**4) == arrangements + with_one_held


@pytest.mark.parametrize("plans", ["optimal", "satisficing", "random_walk", "random_walk_pp"])
@pytest.mark.parametrize("source", GENERATORS)
def test_training_is_valid_repeatable_and_shares_no_problem_with_the_tests(source, plans):
    data, again = (Curriculum(source, plans=plans, counts=(400, 30, 100, 10)) for _ in range(2))
    assert data.training == again.training
    assert all(validate(*lesson).outcome == "valid" for lesson in data.training)
    sets = [
        {each.problem for each in data.training},
        {each.problem for each in data.validation},
        *map(set, data.tests.values()),
    ]
    assert len(set().union(*sets)) == sum(map(len, sets))
    shapes = Shapes(sets[0])
    assert data.census()["data/test/recur_up_to_renaming"] == sum(each in shapes for each in data.tests["test"])


def test_what_is_excluded_is_kept_out_under_any_names(tmp_path):
    kept_out = [draw_blocksworld(3, random.Random(seed)) for seed in range(5)]
    for n, problem in enumerate(kept_out):
        (tmp_path / f"{n}.pddl").write_text(problem.renamed({"a": "red", "c": "blue"}).to_pddl())
    for exclude in (None, str(tmp_path)):
        training = Curriculum(sizes=[3], counts=(300, 0, 0, 0), exclude=exclude).training
        assert any(each.problem in Shapes(kept_out) for each in training) == (exclude is None)


def test_grounding_has_a_limit():
    with pytest.raises(InputError, match="max_grounding"):
        ground(draw_blocksworld(9, random.Random(0)), limit=100)


def test_fast_downward_agrees_caches_and_reports_what_it_cannot_solve(tmp_path):
    pytest.importorskip("up_fast_downward")
    problems = [parse_problem(VAULT, DOMAIN), parse_problem(VAULT.replace("(opens shiny vault)", ""), DOMAIN)]
    solved, impossible = Solver(max_states=0, cache=tmp_path).solve(problems)
    assert (len(solved.plan), validate(problems[0], solved.plan).outcome) == (5, "valid")
    assert impossible.failure == "no plan exists"
    cached, late = Solver(max_states=0, time_limit=0, cache=tmp_path).solve(problems)
    assert cached == solved
    assert "no plan in 0 s" in late.failure


def test_optimal_lengths_and_classes_are_planbench_s(public_data):
    folder = public_data / "planbench"
    rows = csv.DictReader((folder / "optimal_lengths.tsv").read_text().splitlines(), delimiter="\t")
    known = {row["problem"]: int(row["optimal_length"]) for row in rows if row["set"] == "blocksworld"}
    problems = read_folder(Files(), folder / "blocksworld")
    assert {
        f"{each.name}.pddl": len(own.plan) for each, own in zip(problems, Solver().solve(problems), strict=True)
    } == known
    assert len(Shapes(each for each in problems if len(each.objects) == 4)) == 185
