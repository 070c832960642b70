"""`python -m recipes`: lists the recipes. It reads their docstrings, since importing one would import torch."""

import ast
import sys
from pathlib import Path


def list_recipes() -> str:
    lines = ["usage: python -m recipes.<name> <subcommand> [flags]", ""]
    for path in sorted(Path(__file__).parent.glob("[!_]*.py")):
        purpose = (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition(": ")[2]
        lines.append(f"  {path.stem:12} {purpose}")
    return "\n".join([*lines, "", "Add --help to a recipe, or to one of its subcommands."])


if __name__ == "__main__":
    print(list_recipes())
    if set(sys.argv[1:]) - {"-h", "--help"}:
        print("error: A recipe's name follows a dot, as in `python -m recipes.costom fit`.", file=sys.stderr)
        raise SystemExit(2)
