"""DeepSpeed's ZeRO, on GPUs or CPU ranks. Nothing here imports DeepSpeed until it is used."""

from recipes.runtime.zero.strategy import ZeRO

__all__ = ["ZeRO"]
