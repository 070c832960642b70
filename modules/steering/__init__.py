"""Activation steering: vectors, how CAA and ITI find them, and sweeps over many."""

from modules.steering.vector import Steering

__all__ = ["Steering"]
