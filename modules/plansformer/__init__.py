"""Plansformers (Emami, Qiang and Graf, arXiv 2606.03685): language models tuned to write whole plans."""

from modules.plansformer.module import Plansformer
from modules.plansformer.scoring import Attempt, score_attempts

__all__ = ["Attempt", "Plansformer", "score_attempts"]
