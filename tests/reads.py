"""Which settings a piece of our code reads, told by name from the functions that it runs.

A constructor that only checks a setting and stores it does not read it. A setting is read if another function loads an
attribute or a key of its name, or an attribute that a constructor made of it.
"""

import ast
import dis
import inspect
import sys
import textwrap
import threading
from contextlib import contextmanager
from functools import cache
from types import CodeType

from tests.runs import ROOT

PACKAGES = tuple(str(ROOT / name) for name in ("recipes", "callbacks", "modules", "datamodules"))
RULES = str(ROOT / "recipes/runtime/flags")  # these name flags without reading them
CONSTRUCTORS = ("__init__", "__post_init__")


@contextmanager
def functions_run(also=()):
    """Gives a set, which holds our functions that ran, and those of the files in `also`, once this ends."""
    seen, ours = set(), set()

    def record(frame, event, _):
        seen.add(frame.f_code)

    before = sys.gettrace(), threading.gettrace()
    sys.settrace(record)
    threading.settrace(record)
    try:
        yield ours
    finally:
        sys.settrace(before[0])
        threading.settrace(before[1])
    ours.update(code for code in seen if code.co_filename.startswith((*PACKAGES, *also)))


@cache
def all_functions():
    def within(code):
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield inner
                yield from within(inner)

    files = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    return {code for path in files for code in within(compile(path.read_bytes(), str(path), "exec"))}


def unread(flags, functions):
    """Those of the dotted `flags` that none of the `functions` reads."""
    functions = [code for code in functions if code.co_flags & inspect.CO_NEWLOCALS]  # no class or module bodies
    functions = [code for code in functions if not code.co_filename.startswith(RULES)]
    stored = [pair for code in functions if code.co_name in CONSTRUCTORS for pair in _stored(code)]
    members = {name for code in functions if code.co_name not in CONSTRUCTORS for name in _members(code)}
    arguments = {name for code in functions if code.co_filename.startswith(PACKAGES[0]) for name in _arguments(code)}

    def is_read(flag):
        group, _, name = flag.rpartition(".")
        holders = {name, *(attribute for attribute, source in stored if source == name)}
        return bool(holders & members) or (not group and name in arguments)

    return sorted(flag for flag in flags if not is_read(flag))


@cache
def _members(code):
    attributes = {x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    constants = [item for x in code.co_consts for item in (x if isinstance(x, tuple) else [x])]
    return attributes | {constant for constant in constants if isinstance(constant, str)}


@cache
def _arguments(code):
    loads = [x.argval for x in dis.get_instructions(code) if x.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))]
    return {name for x in loads for name in (x if isinstance(x, tuple) else [x])}


@cache
def _stored(constructor):
    """Each attribute that it assigns, paired with each name in what it assigns."""
    pairs = []
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor)))):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            apart = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
            for left, right in zip(target.elts, node.value.elts, strict=True) if apart else [(target, node.value)]:
                names = [getattr(x, "id", getattr(x, "attr", None)) for x in ast.walk(right)]
                pairs += [(x.attr, name) for x in ast.walk(left) if isinstance(x, ast.Attribute) for name in names]
    return pairs
