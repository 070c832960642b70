"""A flag that is typed has an effect, or is refused."""

from recipes.runtime.flags.lists import read_choices, read_texts
from recipes.runtime.flags.refusal import flags_from_a_study, refuse_unused_flags, refuse_unused_in_stage, typed_names

__all__ = [
    "flags_from_a_study",
    "read_choices",
    "read_texts",
    "refuse_unused_flags",
    "refuse_unused_in_stage",
    "typed_names",
]
