"""When to measure and where to log: thin Lightning callbacks."""

from callbacks.curvature import HessianMonitor
from callbacks.instrument import Instrument
from callbacks.probes import LayerProbes
from callbacks.progress import Progress

__all__ = ["HessianMonitor", "Instrument", "LayerProbes", "Progress"]
