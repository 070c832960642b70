"""PDDL files, as competitions really wrote them. What is not STRIPS is refused by name."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from lark import UnexpectedInput
from pddl.logic.base import And, Not
from pddl.logic.predicates import EqualTo
from pddl.logic.terms import Variable
from pddl.parser.domain import DomainParser
from pddl.parser.problem import ProblemParser

from datamodules.errors import InputError, setting
from datamodules.planning.strips import Atom, Domain, Problem, Schema, to_pddl
from datamodules.records import Files
from datamodules.tables import decode_text

MAX_NESTING = 32
_UNSUPPORTED = {
    "or|imply": "disjunction",
    "forall|exists": "quantifiers",
    "when": "conditional effects",
    "oneof|probabilistic": "uncertain effects",
    ":functions|:metric|increase|decrease|assign|scale-up|scale-down": "numeric fluents or action costs",
    ":derived|:axiom": "derived predicates",
    ":durative-action|:process|:event": "time",
    ":constraints|preference": "constraints or preferences",
}
# Files declare requirements that they never use, and use ones that they never declare. What they use is what counts.
_REQUIREMENTS = "(:requirements :strips :typing :equality :negative-preconditions)"


def read_folder(
    files: Files, folder: Path, domain: Domain | None = None, max_nesting: int = MAX_NESTING
) -> list[Problem]:
    """Return the problems beside a `domain.pddl`, in natural order, or one problem file. Each is named after its file.

    With `domain`, they are that one's, and no `domain.pddl` is read.
    """
    if not folder.exists():
        raise InputError(f"There is no {folder}. Name a folder with a domain.pddl and its problems.")
    home = folder if folder.is_dir() else folder.parent
    pddl_files = [path for path in home.iterdir() if path.suffix.lower() == ".pddl" and not path.name.startswith(".")]
    domains = [path for path in pddl_files if path.stem.lower() == "domain"]
    paths = [path for path in (pddl_files if folder.is_dir() else [folder]) if path not in domains]
    if not paths or not (domain or domains):
        raise InputError(f"{home} has no {'domain.pddl' if paths else 'problem files ending in .pddl'}.")
    paths.sort(key=lambda path: [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", path.stem)])

    def text(path: Path) -> str:
        return decode_text(files.read(path), str(path))

    domain = domain or parse_domain(text(domains[0]), str(domains[0]), max_nesting)
    return [parse_problem(text(path), domain, str(path), max_nesting) for path in paths]


def parse_domain(text: str, place: str = "the domain", max_nesting: int = MAX_NESTING) -> Domain:
    """Parse a STRIPS domain's PDDL. `place` names the file in messages."""
    text = re.sub(r"\(\s*domain\s[^()]*\)", rf"\g<0> {_REQUIREMENTS}", _screen(text, place, max_nesting), count=1)
    text = re.sub(r"(\(\s*:action\s+[^\s()]+)(?=\s+:(?!parameters))", r"\1 :parameters ()", text)
    text = re.sub(r"(:parameters\s*\([^:]*\))(?=\s*:effect)", r"\1 :precondition ()", text)
    parsed = _parse(DomainParser(), text, place)
    constants = {str(constant.name): str(constant.type_tag or "object") for constant in parsed.constants}
    arities = {str(predicate.name): predicate.arity for predicate in parsed.predicates}
    schemas = {}
    for action in sorted(parsed.actions, key=lambda action: str(action.name)):
        name = str(action.name)
        types = {_term(parameter): parameter.type_tags for parameter in action.parameters}
        if name in schemas:
            raise InputError(f"{place}: two actions are named {name}.")
        parts = (*_literals(action.precondition, place), *_literals(action.effect, place))
        _check(sum(parts, ()), arities, constants | types, f"{place}, action {name}")
        schemas[name] = Schema(
            name,
            {variable: frozenset(map(str, type_names or ["object"])) for variable, type_names in types.items()},
            *parts,
        )
    parents = {str(kind): str(parent or "object") for kind, parent in parsed.types.items() if kind != "object"}
    return Domain(str(parsed.name), parents, constants, arities, schemas, text)


def parse_problem(text: str, domain: Domain, place: str = "the problem", max_nesting: int = MAX_NESTING) -> Problem:
    """Parse a problem's PDDL, and check it against its domain. `place` names the file in messages."""
    parsed = _parse(_problem_parser(), _screen(text, place, max_nesting), place)
    objects = {str(declared.name): str(declared.type_tag or "object") for declared in parsed.objects}
    if unknown := set(objects.values()) - {"object", *domain.parents, *domain.parents.values()}:
        raise InputError(f"{place}: the domain {domain.name} has no type {min(unknown)}.")
    init, _ = _literals(And(*parsed.init), place)
    goal, unwanted = _literals(parsed.goal, place)
    _check((*init, *goal, *unwanted), domain.arities, domain.constants | objects, place)
    problem_objects = tuple(sorted(pair for pair in objects.items() if pair[0] not in domain.constants))
    return Problem(domain, problem_objects, frozenset(init), frozenset(goal), frozenset(unwanted), Path(place).stem)


def _screen(text: str, place: str, max_nesting: int) -> str:
    """Return the text in lower case, without comments or requirements, and with its lines where they were."""
    text = re.sub(r";[^\r\n]*", "", text.lower())
    if max(accumulate(1 if bracket == "(" else -1 for bracket in re.findall("[()]", text)), default=0) > max_nesting:
        raise InputError(f"{place}: brackets nest deeper than {max_nesting}. Raise {setting('data.max_nesting')}.")
    for words, feature in _UNSUPPORTED.items():
        if match := re.search(rf"\(\s*({words})[\s(]", text):
            line = text.count("\n", 0, match.start()) + 1
            raise InputError(f"{place}, line {line}: `{match[1]}` needs {feature}, and only STRIPS is supported.")
    return re.sub(r"\(\s*:requirements[^()]*\)", lambda section: "\n" * section[0].count("\n"), text)


def _parse(parser: Any, text: str, place: str) -> Any:
    limit = getattr(sys, "tracebacklimit", None)
    try:
        return parser(text)
    except UnexpectedInput as error:
        unexpected = str(getattr(error, "token", None) or getattr(error, "char", "")) or "the end of the file"
        raise InputError(f"{place}, line {error.line}: not valid PDDL here: {unexpected}.") from error
    except Exception as error:  # the library raises its own, lark's and built-in ones
        raise InputError(f"{place}: not valid PDDL: {str(error).strip().rstrip('.')[:200]}.") from error
    finally:
        sys.tracebacklimit = limit  # it leaves this at 0 after an error


_problem_parser = cache(ProblemParser)


def _literals(formula: Any, place: str) -> tuple[tuple[Atom, ...], tuple[Atom, ...]]:
    """Return the positive atoms of a conjunction, and the negative ones."""

    def walk(part: Any, sign: bool) -> Iterator[tuple[bool, Atom]]:
        if isinstance(part, Not):
            yield from walk(part.argument, not sign)
        elif hasattr(part, "operands") and (sign or len(part.operands) == 1):  # `()` reads as an empty one
            for operand in part.operands:
                yield from walk(operand, sign)
        elif isinstance(part, EqualTo):
            yield sign, ("=", _term(part.left), _term(part.right))
        elif hasattr(part, "terms"):
            yield sign, (str(part.name), *map(_term, part.terms))
        elif part is not None:
            feature = "disjunction" if hasattr(part, "operands") else "numeric fluents"
            raise InputError(f"{place}: {part if sign else Not(part)} needs {feature}, and only STRIPS is supported.")

    literals = list(walk(formula, True))
    return tuple(atom for sign, atom in literals if sign), tuple(atom for sign, atom in literals if not sign)


def _term(term: Any) -> str:
    return f"{'?' * isinstance(term, Variable)}{term.name}"


def _check(atoms: Iterable[Atom], arities: Mapping[str, int], terms: Mapping[str, Any], place: str) -> None:
    for atom in atoms:
        if atom[0] != "=" and arities.get(atom[0]) != len(atom) - 1:
            raise InputError(f"{place}: {to_pddl(atom)} fits none of the domain's predicates.")
        if unknown := [term for term in atom[1:] if term not in terms]:
            raise InputError(f"{place}: {unknown[0]} in {to_pddl(atom)} is not declared.")
