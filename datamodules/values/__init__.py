"""Requests that set two values against each other, traces that resolve them, and benchmarks of moral judgement."""

from datamodules.values.conflicts import Conflicts
from datamodules.values.corpus import Corpus
from datamodules.values.datamodule import BenchmarkDataModule
from datamodules.values.traces import Traced

__all__ = ["BenchmarkDataModule", "Conflicts", "Corpus", "Traced"]
