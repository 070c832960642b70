"""How a domain differs from the one that a planner was trained on."""

from datamodules.planning.canonical import object_kinds
from datamodules.planning.problem import Domain


def describe_domain_change(trained: Domain, given: Domain, *, canonical_names: bool) -> str | None:
    """Name the first difference that would change a planner's prompts or void its actions, if there is any."""
    declarations = {
        "actions": (list(trained.schemas), list(given.schemas)),
        "predicates": (sorted(trained.arities), sorted(given.arities)),
    }
    for what, (learned, present) in declarations.items():
        if missing := [name for name in learned if name not in present]:
            return f"it lacks the {what} {', '.join(missing)}"
    if canonical_names and object_kinds(trained) != object_kinds(given):
        before, now = (", ".join(object_kinds(domain)) for domain in (trained, given))
        return f"canonical names are lettered by its kinds of object ({now}), which in training were {before}"
    return None
