"""Prompts and text that have nothing to do with a fine-tune, on which its side effects are read."""

from datamodules.traits.neutral import neutral_passages, neutral_prompts

__all__ = ["neutral_passages", "neutral_prompts"]
