"""PDDL files, as competitions really wrote them: ADL with action costs. What goes beyond that is refused by name.

Files declare requirements that they never use, and use ones that they never declare. What they use is what counts.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from datamodules.errors import InputError, setting
from datamodules.planning.forms import Fault, Form, read_forms
from datamodules.planning.formulas import Atom, Condition, count_bindings
from datamodules.planning.grounding import MAX_GROUNDING
from datamodules.planning.problem import TOTAL_COST, Domain, Problem, Schema
from datamodules.planning.scope import Scope, conjuncts, operands, read_cost, read_name, read_typed_list
from datamodules.records import Files
from datamodules.tables import decode_text

MAX_NESTING = 32
_SECTIONS = {
    "domain": (":types", ":constants", ":predicates", ":functions", ":action"),
    "problem": (":objects", ":init", ":goal", ":metric"),
}
_IGNORED_SECTIONS = (":requirements", ":domain", ":length")
_REQUIREMENTS = "(:requirements :strips :typing :equality :negative-preconditions :adl :action-costs)"
_Sections = dict[str, list[Form]]
_DEFINITION = re.compile(rb"\(\s*define\s*\(", re.IGNORECASE)


def read_folder(
    files: Files,
    folder: Path,
    domain: Domain | None = None,
    max_nesting: int = MAX_NESTING,
    max_grounding: int = MAX_GROUNDING,
) -> list[Problem]:
    """Return the problems beside a `domain.pddl`, in natural order, or one problem file. Each is named after its file.

    With `domain`, they are that one's, and no `domain.pddl` is read.
    """
    paths = [path for path in ([folder] if folder.is_file() else _pddl_files(folder)) if not _is_domain(path)]
    if not paths:
        raise InputError(f"{_home(folder)} has no problem files ending in .pddl.")
    paths.sort(key=lambda path: [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", path.stem)])
    if twins := [stem for stem, count in Counter(path.stem for path in paths).items() if count > 1]:
        raise InputError(
            f"{folder} has two problem files named {twins[0]}, whose plans would share a file. Rename one."
        )
    domain = domain or read_domain(files, folder, max_nesting)
    return [parse_problem(_text(files, path), domain, str(path), max_nesting, max_grounding) for path in paths]


def read_domain(files: Files, folder: Path, max_nesting: int = MAX_NESTING) -> Domain:
    """Return the domain of a folder of problems, or of one problem file in it."""
    path = next(filter(_is_domain, _pddl_files(folder)), None)
    if not path:
        raise InputError(f"{_home(folder)} has no domain.pddl.")
    return parse_domain(_text(files, path), str(path), max_nesting)


def _pddl_files(folder: Path) -> list[Path]:
    if not folder.exists():
        raise InputError(f"There is no {folder}. Name a folder with a domain.pddl and its problems.")
    visible = (path for path in _home(folder).iterdir() if not path.name.startswith("."))
    return [path for path in visible if path.suffix.lower() == ".pddl" or _is_pddl_without_suffix(path)]


def _is_pddl_without_suffix(path: Path) -> bool:
    """Return whether a file is PDDL under a name such as the early competitions' `pfile1`."""
    return path.is_file() and not path.suffix and bool(_DEFINITION.search(path.read_bytes()))


def _home(folder_or_file: Path) -> Path:
    return folder_or_file if folder_or_file.is_dir() else folder_or_file.parent


def _is_domain(path: Path) -> bool:
    return path.stem.lower() == "domain"


def _text(files: Files, path: Path) -> str:
    return decode_text(files.read(path), str(path))


def parse_domain(text: str, place: str = "the domain", max_nesting: int = MAX_NESTING) -> Domain:
    """Parse a domain's PDDL. `place` names the file in messages."""
    with _naming(place):
        name, sections = _read_sections(text, "domain", max_nesting)
        ancestors = _read_types(sections[":types"])
        scope = Scope(ancestors, {}, {}, frozenset())
        constants = _read_objects(sections[":constants"], scope)
        arities = _read_arities(sections[":predicates"], scope)
        functions = _read_arities(sections[":functions"], scope)
        scope = Scope(ancestors, arities, functions, frozenset(constants))
        schemas: dict[str, Schema] = {}
        for action in sections[":action"]:
            schema = _read_action(action, scope)
            if schemas.setdefault(schema.name, schema) is not schema:
                raise action.fault(f"two actions are named {schema.name}")
    body = "\n".join(str(section) for key in _SECTIONS["domain"] for section in sections[key])
    text = f"(define (domain {name})\n{_REQUIREMENTS}\n{body})\n"
    return Domain(name, ancestors, constants, arities, functions, dict(sorted(schemas.items())), text)


def parse_problem(
    text: str,
    domain: Domain,
    place: str = "the problem",
    max_nesting: int = MAX_NESTING,
    max_grounding: int = MAX_GROUNDING,
) -> Problem:
    """Parse a problem's PDDL, and check it against its domain. `place` names the file in messages."""
    with _naming(place):
        _, sections = _read_sections(text, "problem", max_nesting)
        if missing := [key for key in (":init", ":goal") if not sections[key]]:
            raise Fault(f"there is no ({missing[0]} …)")
        scope = Scope(domain.ancestors, domain.arities, domain.functions, frozenset(domain.constants))
        objects = _read_objects(sections[":objects"], scope)
        scope = replace(scope, terms=scope.terms.union(objects))
        init, prices = _read_init(sections[":init"], scope)
        for metric in sections[":metric"]:
            if metric[1:] != ["minimize", [TOTAL_COST]] or TOTAL_COST not in domain.functions:
                raise metric.unreadable()
        problem = Problem(
            domain,
            tuple((name, kind) for name, kind in objects.items() if name not in domain.constants),
            init,
            prices=tuple(sorted(prices.items())),
            has_costs=bool(sections[":metric"]),
            name=Path(place).stem,
        )
        goal = Condition.join(scope.condition(part) for section in sections[":goal"] for part in operands(section))
        _limit_quantifiers(problem, goal, max_grounding)
    return _with_goal(problem, goal)


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise InputError(f"{place}, {fault}.") from fault


def _read_sections(text: str, kind: str, max_nesting: int) -> tuple[str, _Sections]:
    """Return the name of the one domain or problem in a file, and its sections by their first word."""
    forms = [form for form in read_forms(text, max_nesting) if form.head != "in-package"]
    match forms:
        case [["define", [declared, str(name)], *_] as definition] if declared == kind:
            sections: _Sections = {key: [] for key in _SECTIONS[kind]}
        case _:
            raise Fault(f"expected one (define ({kind} NAME) …), and nothing else")
    for section in operands(definition)[1:]:
        if section.head in sections:
            sections[section.head].append(section)
        elif section.head not in _IGNORED_SECTIONS:
            raise section.unreadable()
    return name, sections


def _read_types(sections: Collection[Form]) -> dict[str, frozenset[str]]:
    """Return each type's ancestors. A type may have several parents, and a parent need not be listed itself."""
    parents = defaultdict[str, set[str]](set, object=set())
    for section in sections:
        for kind, own_parents in read_typed_list(section, section[1:]):
            parents[kind] |= own_parents
    ancestors = {}
    for kind in set(parents).union(*parents.values()):
        lineage = [kind, "object"]
        for ancestor in lineage:
            lineage += parents[ancestor].difference(lineage)
        ancestors[kind] = frozenset(lineage)
    return ancestors


def _read_objects(sections: Collection[Form], scope: Scope) -> dict[str, str]:
    """Return each object's type, in the order of their names."""
    objects: dict[str, str] = {}
    for section in sections:
        declared, _ = scope.declare(section, section[1:])
        for name, (kind, *others) in declared:
            if others or objects.setdefault(name, kind) != kind:
                raise section.fault(f"{name} has two types")
    return dict(sorted(objects.items()))


def _read_arities(sections: Collection[Form], scope: Scope) -> dict[str, int]:
    """Return how many arguments each predicate or function takes."""
    arities: dict[str, int] = {}
    for section in sections:
        for signature in section[1:]:
            if section.head == ":functions" and signature in ("-", "number"):
                continue
            if not isinstance(signature, Form):
                raise section.fault(f"not valid PDDL here: {signature}")
            name = read_name(signature, signature.head)
            parameters, _ = scope.declare(signature, signature[1:], "?")
            if arities.setdefault(name, len(parameters)) != len(parameters):
                raise signature.fault(f"{name} is declared with two numbers of arguments")
    return arities


def _read_action(action: Form, scope: Scope) -> Schema:
    if len(action) % 2:
        raise action.unreadable()
    name = read_name(action, action[1])
    keys = (":parameters", ":precondition", ":effect")
    parts: dict[str, Form] = {}
    for key, part in zip(action[2::2], action[3::2], strict=True):
        if key not in keys or key in parts or not isinstance(part, Form):
            raise action.fault(f"the action {name} has {key}, and may have only one each of {', '.join(keys)}")
        parts[key] = part
    declared, precondition, effect = (parts.get(key, Form([], action.line)) for key in keys)
    parameters, scope = scope.declare(declared, declared, "?")
    if len(dict(parameters)) < len(parameters):
        raise declared.fault(f"two parameters of {name} have one name")

    changes = []
    fixed_cost = Decimal(0)
    cost_terms = []
    for part in conjuncts(effect):
        match part:
            case ["increase", [total] as increased, amount] if total == TOTAL_COST:
                scope.function(increased)
                if isinstance(amount, str):
                    fixed_cost += read_cost(part, amount)
                else:
                    cost_terms.append(scope.function(amount))
            case _:
                changes.append(part)
    condition = scope.condition(precondition).as_conjunction()
    return Schema(name, dict(parameters), condition, scope.effect(changes), fixed_cost, tuple(cost_terms))


def _read_init(sections: Collection[Form], scope: Scope) -> tuple[frozenset[Atom], dict[Atom, Decimal]]:
    """Return the atoms that are true at the start, and the values of the cost functions."""
    atoms = set()
    prices: dict[Atom, Decimal] = {}
    for form in (form for section in sections for form in operands(section)):
        match form:
            case ["=", Form() as term, str(value)]:
                price = read_cost(form, value)
                if prices.setdefault(scope.function(term), price) != price:
                    raise form.fault(f"{term} has two values")
            case ["at", str(), Form()]:
                raise form.unsupported("time")
            case ["not", Form() as false_anyway]:
                scope.state_atom(false_anyway)
            case _:
                atoms.add(scope.state_atom(form))
    prices.pop((TOTAL_COST,), None)
    return frozenset(atoms), prices


def _limit_quantifiers(problem: Problem, goal: Condition, limit: int) -> None:
    """Refuse a problem in which one action, or the goal, is too large to simulate."""
    members = problem.members
    counts = {name: schema.count_quantified(members) for name, schema in problem.domain.schemas.items()}
    for name, count in (counts | {"the goal": count_bindings(goal, members)}).items():
        if count > limit:
            raise Fault(f"{name} quantifies over more than {limit:,} bindings. Raise {setting('data.max_grounding')}")


def _with_goal(problem: Problem, goal: Condition) -> Problem:
    """Return the problem with a ground goal, so that `forall` reads to a model as the atoms that it stands for."""
    if goal.variables or goal.parts or goal.any_of:
        goal = goal.ground({}, problem.members).given(problem.init, problem.domain.fluents).as_conjunction()
    alternatives = tuple(sorted(part.renamed({}) for part in goal.parts))
    return replace(problem, goal=frozenset(goal.needs), unwanted=frozenset(goal.forbids), alternatives=alternatives)
