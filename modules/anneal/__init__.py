"""Annealing chain-of-thought: scoring a model on benchmarks, and comparing the arms of the study."""
