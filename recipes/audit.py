"""`python -m recipes.audit`: is a probe a monitor of the action, or only of the situation?"""

from collections.abc import Callable

from recipes.runtime.commands.audit_concepts import concepts
from recipes.runtime.commands.audit_disposition import disposition
from recipes.runtime.commands.audit_prefill import prefill
from recipes.runtime.functions import Commands


class AuditRecipe(Commands):
    """Test a probe for generalisation and specificity, before trusting it to warn of an action."""

    recipe = "audit"

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return {"disposition": disposition, "prefill": prefill, "concepts": concepts}


if __name__ == "__main__":
    AuditRecipe.main()
