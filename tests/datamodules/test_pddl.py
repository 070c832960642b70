"""PDDL beyond STRIPS, and as competitions spell it."""

import random
from decimal import Decimal
from itertools import product

import pytest

from datamodules import InputError
from datamodules.planning.grounding import ground
from datamodules.planning.reading import parse_domain, parse_problem
from datamodules.planning.renaming import Shapes
from datamodules.planning.solving import Solver
from datamodules.planning.text import write_prompt
from datamodules.planning.validation import apply, validate
from datamodules.planning.walks import walk
from tests.datamodules.test_planning import DOORS, VAULT

LAMPS = """(define (domain lamps) (:requirements :adl :action-costs)
  (:types lamp room - object spot - lamp)
  (:predicates (on ?l - lamp) (in ?l - lamp ?r - room) (at ?r - room) (seen ?r - room) (fragile ?l - lamp))
  (:functions (total-cost) - number (distance ?a ?b - room) - number)
  (:action go :parameters (?a ?b - room) :precondition (and (at ?a) (not (= ?a ?b)))
    :effect (and (not (at ?a)) (at ?b) (increase (total-cost) (distance ?a ?b))))
  (:action light :parameters (?l - lamp ?r - room) :precondition (and (at ?r) (in ?l ?r))
    :effect (and (on ?l) (increase (total-cost) 2)))
  (:action look :parameters (?r - room) :precondition (and (at ?r) {precondition}) :effect (and (seen ?r) {effect})))
"""
HOUSE = """(define (problem house) (:domain lamps) (:objects a b - lamp c - spot hall den attic - room)
  (:init (at hall) (in a hall) (in b hall) (in c den) (on b) (fragile a) (= (total-cost) 0)
    (= (distance hall den) 9) (= (distance hall attic) 1) (= (distance attic den) 3)
    (= (distance den hall) 1) (= (distance attic hall) 1) (= (distance den attic) 0))
  (:goal {goal}) (:metric minimize (total-cost)))
"""
FEATURES = {
    "costs": {},
    "or": {"precondition": "(or (seen ?r) (exists (?l - spot) (on ?l)))"},
    "exists": {"precondition": "(exists (?l - lamp) (and (in ?l ?r) (on ?l)))"},
    "forall and imply": {"precondition": "(forall (?l - lamp) (imply (in ?l ?r) (on ?l)))"},
    "not and": {"precondition": "(not (and (seen ?r) (not (forall (?l - lamp) (on ?l)))))"},
    "not exists": {"precondition": "(not (exists (?l - lamp) (and (on ?l) (not (in ?l ?r)))))", "goal": "(seen hall)"},
    "nested": {
        "precondition": "(forall (?s - room) (or (not (seen ?s)) (exists (?l - lamp) (and (in ?l ?s) (on ?l)))))"
    },
    "when": {"effect": "(when (seen ?r) (forall (?s - spot) (on ?s)))", "goal": "(and (on c) (at hall))"},
    "toggle": {
        "effect": "(forall (?l - lamp) (and (when (on ?l) (not (on ?l))) (when (not (on ?l)) (on ?l))))",
        "goal": "(and (on c) (not (on b)))",
    },
    "forall when": {
        "effect": "(forall (?l - lamp) (when (and (in ?l ?r) (not (fragile ?l))) (not (on ?l))))",
        "goal": "(and (on a) (not (on b)))",
    },
    "goal forall": {"goal": "(forall (?l - lamp) (imply (not (fragile ?l)) (on ?l)))"},
    "goal exists": {"goal": "(and (seen hall) (exists (?r - room) (and (seen ?r) (not (at ?r)))))"},
    "goal or": {"goal": "(or (on c) (and (on a) (seen attic)))"},
}


def texts_of(precondition="", effect="", goal="(and (seen hall) (seen den))"):
    return LAMPS.format(precondition=precondition, effect=effect), HOUSE.format(goal=goal)


def problem_of(**parts):
    domain, problem = texts_of(**parts)
    return parse_problem(problem, parse_domain(domain))


@pytest.mark.filterwarnings("ignore:'parseString' deprecated")
@pytest.mark.parametrize("feature", FEATURES)
def test_verdicts_and_costs_are_unified_planning_s_on_valid_and_broken_plans(feature):
    from unified_planning.engines import FailedValidationReason, SequentialPlanValidator
    from unified_planning.io import PDDLReader

    parts = FEATURES[feature]
    problem = problem_of(**parts)
    if feature == "when":  # its reader takes the quantifier only outside
        parts = parts | {"effect": "(forall (?s - spot) (when (seen ?r) (on ?s)))"}
    reader = PDDLReader()
    theirs = reader.parse_problem_string(*texts_of(**parts))
    world = ground(problem)
    rng = random.Random(0)
    [solution] = Solver().solve([problem])
    plans = [
        solution.plan,
        *(solution.plan[:place] + solution.plan[place + 1 :] for place in range(len(solution.plan))),
    ]
    for _ in range(10):
        steps = [action for action, _ in world.wander(world.encode(problem.init), 7, rng)]
        plans += [steps, *([*steps, ("look", room)] for room in ("hall", "den"))]

    outcomes = set()
    reasons = {None: "valid", FailedValidationReason.UNSATISFIED_GOALS: "goal_unmet"}
    for plan in plans:
        steps = reader.parse_plan_string(theirs, "\n".join(f"({' '.join(action)})" for action in plan))
        validator = SequentialPlanValidator()
        validator.skip_checks = True
        result = validator.validate(theirs, steps)
        outcomes.add(outcome := validate(problem, plan).outcome)
        assert outcome == reasons.get(result.reason, "inapplicable"), plan
        if outcome == "valid":
            assert [problem.cost(plan)] == list(result.metric_evaluations.values())
    assert outcomes == {"valid", "goal_unmet", "inapplicable"}


@pytest.mark.parametrize("feature", FEATURES)
def test_the_search_has_the_simulator_s_moves_and_goal(feature):
    problem = problem_of(**FEATURES[feature])
    world = ground(problem)
    actions = [
        (name, *objects)
        for name, schema in problem.domain.schemas.items()
        for objects in product(*map(problem.members, schema.parameters.values()))
    ]
    plan, state, bits = [], problem.init, world.encode(problem.init)
    for action, after in world.wander(bits, 25, random.Random(0)):
        applicable = [move for move in actions if validate(problem, [*plan, move]).steps > len(plan)]
        assert sorted(applicable) == sorted(move for move, _ in world.successors(bits))
        plan, state, bits = [*plan, action], apply(problem, state, action), after
        assert world.facts.union(world.decode(bits)) == state
        assert world.check(problem.goal_condition).passes(bits) == (validate(problem, plan).outcome == "valid")
    walks = [walk(problem, world, 12, random.Random(seed), revisit=False) for seed in range(5)]
    assert {validate(*found).outcome for found in walks if found} == {"valid"}


@pytest.mark.parametrize("feature", ["costs", "nested", "toggle", "goal exists"])
def test_the_cheapest_cost_is_fast_downward_s(feature):
    pytest.importorskip("up_fast_downward")
    problem = problem_of(**FEATURES[feature])
    [ours], [theirs] = (Solver(max_states, cache=None).solve([problem]) for max_states in (10**4, 0))
    assert validate(problem, theirs.plan).outcome == "valid"
    assert problem.cost(ours.plan) == problem.cost(theirs.plan)


def test_the_cheapest_plan_goes_the_long_way_and_without_a_metric_the_short_one():
    domain, text = texts_of(goal="(at den)")
    priced = parse_problem(text.replace("attic) 1)", "attic) 0.10)"), parse_domain(domain))
    counted = parse_problem(text.replace("(:metric minimize (total-cost))", ""), parse_domain(domain))
    long_way, short_way = (solution.plan for solution in Solver().solve([priced, counted]))
    assert (long_way, priced.cost(long_way)) == ((("go", "hall", "attic"), ("go", "attic", "den")), Decimal("3.1"))
    assert (short_way, counted.cost(short_way)) == ((("go", "hall", "den"),), 1)


def test_an_action_without_a_price_is_not_applicable():
    domain, text = texts_of(goal="(at den)")
    problem = parse_problem(text.replace("(= (distance attic den) 3)", ""), parse_domain(domain))
    verdict = validate(problem, [("go", "hall", "attic"), ("go", "attic", "den")])
    assert verdict.reason == "(go attic den) needs a value for (distance attic den)"
    assert Solver().solve([problem])[0].plan == (("go", "hall", "den"),)


def test_an_inner_variable_hides_an_outer_one_of_its_name():
    problem = problem_of(effect="(forall (?l - spot) (when (not (on ?l)) (forall (?l - lamp) (on ?l))))")
    assert apply(problem, problem.init, ("look", "hall")) - problem.init == {("seen", "hall"), ("on", "a"), ("on", "c")}


def test_a_prompt_has_the_costs_and_a_goal_without_quantifiers():
    everything = write_prompt(problem_of(**FEATURES["goal forall"]))
    assert "\ncosts: distance attic den 3, distance attic hall 1, " in everything
    assert "\ngoal: on b, on c\n" in everything
    assert "\ngoal: (or (on c) (and (on a) (seen attic)))\n" in write_prompt(problem_of(**FEATURES["goal or"]))


def test_prices_and_disjunctions_count_in_equality_up_to_renaming():
    problem = problem_of(**FEATURES["goal or"])
    domain = problem.domain
    assert problem.renamed({"a": "z", "den": "attic", "attic": "den"}) in Shapes([problem])
    assert parse_problem(problem.to_pddl(), domain) == problem
    assert parse_problem(problem.to_pddl().replace("den) 9", "den) 8"), domain) not in Shapes([problem])
    regrouped = HOUSE.format(goal="(or (on a) (and (on c) (seen attic)))")
    assert parse_problem(regrouped, domain) not in Shapes([problem])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("room key - object", "room key object"),
        ("gold - key", "gold - key gold - metal"),
        ("gold - key", "gold - (either key metal) key - gold"),
        ("(?k - key ?r - room)\n    :precondition (and (at ?r)", "(?k - object ?r -room) :precondition (and (at?r)"),
        ("(?r - room) :precondition (and)", "(?r - (either room gold)) :precondition ()"),
        (":precondition (and) ", ""),
        ("(and (not (at ?a)) (at ?b))", "(and (and (not (at ?a))) (and) (at ?b))"),
        ("(DEFINE", '(in-package "PDDL") (DEFINE'),
        (":adl", ":domain-axioms :fluents"),
        ("(has ?k - key)", "(has ?k - key) (assign ?k) (number ?k ?k)"),
    ],
)
def test_another_spelling_of_a_domain_gives_the_same_plan(old, new):
    assert old in DOORS
    problems = [parse_problem(VAULT, parse_domain(text)) for text in (DOORS, DOORS.replace(old, new))]
    clean, respelled = Solver().solve(problems)
    assert len(clean.plan) == 5
    assert respelled == clean


def test_an_object_is_of_each_parent_s_type():
    domain = parse_domain(DOORS.replace("gold - key", "gold - key gold - room"))
    assert validate(parse_problem(VAULT, domain), [("take", "iron", "hall"), ("go", "hall", "shiny")]).steps == 2
    assert validate(parse_problem(VAULT, domain), [("go", "hall", "iron")]).outcome == "unknown"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(on ?l) (incr", "(oneof (on ?l) (and)) (incr", "line 8: `oneof` needs uncertain effects"),
        ("(increase (total-cost) 2)", "(decrease (distance ?r ?r) 2)", "`decrease` needs numbers other than action"),
        ("(increase (total-cost) 2)", "(when (on ?l) (increase (total-cost) 2))", "`increase` needs numbers other"),
        ("(in ?l ?r))", "(> (distance ?r ?r) 1))", "`>` needs numbers other than action costs"),
        ("(in ?l ?r))", "(= (distance ?r ?r) 1))", "`=` needs numbers other than action costs"),
        ("(:action light", "(:derived (seen ?r) (at ?r)) (:action light", "`:derived` needs derived predicates"),
        ("(:action light", "(:durative-action light", "`:durative-action` needs time"),
        ("(:init", "(:init (at 10 (on a))", "`at` needs time"),
        ("(:metric minimize", "(:metric maximize", "`:metric` needs numbers other than action costs"),
        ("(:goal", "(:constraints (always (on b))) (:goal", "needs constraints or preferences"),
        ("(total-cost) 2)", "(total-cost) -2)", "a cost is a number from 0 up, and -2 is none"),
        ("(on b)", "(on b) (= (distance hall den) 1)", r"\(distance hall den\) has two values"),
        ("(and (on ?l) (incr", "(and (lit ?l) (incr", r"\(lit \?l\) fits none of the domain's predicates"),
        ("(and (on ?l) (incr", "(and (= ?l ?l) (incr", "fits none of the domain's predicates"),
        ("(and (on ?l) (incr", "(and (on ?x) (incr", r"\?x in \(on \?x\) is not declared"),
        ("(on b)", "(on d)", r"d in \(on d\) is not declared"),
        ("c - spot", "c - torch", "the domain has no type torch"),
        ("c - spot", "c a - spot", "a has two types"),
        ("c - spot", "c 2nd - spot", "2nd is no name"),
        ("attic - room)", "attic -)", "lacks a type after a dash"),
        ("(:action light", "(:action go", "two actions are named go"),
        ("(?a ?b - room) :pre", "(?a ?b ?a - room) :pre", "two parameters of go have one name"),
        ("(?a ?b - room) :pre", "(?a - room) :vars (?b - room) :pre", "the action go has :vars"),
        ("(:goal", "(:aim", r"not valid PDDL here: \(:aim"),
        ("(problem house)", "(domain house)", r"expected one \(define \(problem NAME\)"),
        ("(total-cost)))\n", "(total-cost))\n", "not valid PDDL here: the end of the file"),
        ("(on b)", "(and " * 50 + ")" * 50, "nest deeper than 32"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(old, new, message):
    domain, problem = (text.replace(old, new) for text in texts_of())
    with pytest.raises(InputError, match=message):
        parse_problem(problem, parse_domain(domain))


def test_damage_to_any_word_gives_a_problem_or_a_message():
    texts = texts_of(**FEATURES["nested"] | FEATURES["toggle"])
    rng = random.Random(0)
    refused = 0
    for _ in range(300):
        words = [text.replace("(", "( ").replace(")", " )").split() for text in texts]
        damaged = rng.choice(words)
        place = rng.choice([place for place, word in enumerate(damaged) if word not in "()"])
        damaged[place] = rng.choice(["", "()", "(())", f"({damaged[place]})", "-", "?", "7", rng.choice(damaged)])
        domain, problem = map(" ".join, words)
        try:
            Solver().solve([parse_problem(problem, parse_domain(domain))])
        except InputError:
            refused += 1
    assert 150 < refused < 300


def test_quantifiers_have_a_limit_in_reading_and_in_grounding():
    domain, text = texts_of(precondition="(forall (?a ?b ?c ?d) (or (= ?a ?b) (on ?c)))")
    with pytest.raises(InputError, match=r"look quantifies over more than 1,000 bindings\. Raise .*max_grounding"):
        parse_problem(text, parse_domain(domain), max_grounding=1000)
    with pytest.raises(InputError, match="Grounding look tries over 2,000 bindings"):
        ground(parse_problem(text, parse_domain(domain), max_grounding=2000), 2000)
