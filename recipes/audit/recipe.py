"""The subcommands of `python -m recipes.audit`."""

from collections.abc import Callable

from recipes.audit.concepts import concepts
from recipes.audit.disposition import disposition
from recipes.audit.flags import unused_flags
from recipes.audit.prefill import prefill
from recipes.runtime.functions import Commands


class AuditRecipe(Commands):
    """Test a probe for generalisation and specificity, before trusting it to warn of an action."""

    recipe = "audit"
    unused_flags = staticmethod(unused_flags)

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return {"disposition": disposition, "prefill": prefill, "concepts": concepts}
