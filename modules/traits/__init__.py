"""What a fine-tune teaches besides its task: a trait's direction, the rows that carry it, and the drift along it."""

from modules.traits.trait import Trait

__all__ = ["Trait"]
