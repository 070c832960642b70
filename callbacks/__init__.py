"""When to measure and where to log: thin callbacks for Lightning, and an adapter for transformers' trainer."""

from typing import Any

from callbacks.curvature import HessianMonitor
from callbacks.instrument import Instrument
from callbacks.prevention import TraitPrevention
from callbacks.probes import LayerProbes
from callbacks.progress import Progress
from callbacks.step_statistics import StepStatistics
from callbacks.traits import TraitMonitor

__all__ = [
    "HessianMonitor",
    "Instrument",
    "LayerProbes",
    "Progress",
    "StepStatistics",
    "TraitMonitor",
    "TraitPrevention",
    "TransformersCallback",
]


def __getattr__(name: str) -> Any:
    """Import `TransformersCallback` on first use, since importing transformers' trainer would slow every recipe."""
    if name != "TransformersCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from callbacks.transformers_callback import TransformersCallback

    return TransformersCallback
