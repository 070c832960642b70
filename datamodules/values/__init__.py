"""Requests that set two values against each other, traces that resolve them, and benchmarks of moral judgement."""
