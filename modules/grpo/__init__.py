"""Group relative policy optimisation of a language model against a reward."""

from modules.grpo.module import GRPO

__all__ = ["GRPO"]
