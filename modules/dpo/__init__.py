"""Direct preference optimisation of a language model on pairs of replies."""

from modules.dpo.module import DPO

__all__ = ["DPO"]
