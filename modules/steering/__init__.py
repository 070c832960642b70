"""Activation steering: vectors, how CAA and ITI find them, and sweeps over many."""

from modules.steering.learning import Contrast, mean_difference
from modules.steering.vector import Steering

__all__ = ["Contrast", "Steering", "mean_difference"]
