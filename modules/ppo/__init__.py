"""Proximal policy optimisation of a language model against a reward."""

from modules.ppo.module import PPO
from modules.rl.episodes import Episode
from modules.rl.scoring import HeldOut, score_held_out

__all__ = ["PPO", "Episode", "HeldOut", "score_held_out"]
