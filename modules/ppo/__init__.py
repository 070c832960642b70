"""Proximal policy optimisation of a language model against a reward."""

from modules.ppo.module import PPO

__all__ = ["PPO"]
