"""`python -m recipes`: lists the recipes. It reads their docstrings, since importing one would import torch."""

import ast
import sys
from pathlib import Path


def _find_recipes() -> dict[str, Path]:
    """Return the file whose docstring describes each recipe, which is a package or a single file."""
    folder = Path(__file__).parent
    packages = {path.parent.name: path.with_name("__init__.py") for path in folder.glob("*/__main__.py")}
    return packages | {path.stem: path for path in folder.glob("[!_]*.py")}


def list_recipes() -> str:
    """Print each recipe's name and purpose."""
    lines = ["usage: python -m recipes.<name> <subcommand> [flags]", ""]
    for name, path in sorted(_find_recipes().items()):
        purpose = (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition(": ")[2]
        lines.append(f"  {name:12} {purpose}")
    return "\n".join([*lines, "", "Add --help to a recipe, or to one of its subcommands."])


if __name__ == "__main__":
    print(list_recipes())
    if set(sys.argv[1:]) - {"-h", "--help"}:
        print("error: A recipe's name follows a dot, as in `python -m recipes.costom fit`.", file=sys.stderr)
        raise SystemExit(2)
