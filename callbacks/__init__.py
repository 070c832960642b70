"""When to measure and where to log: thin Lightning callbacks."""

from callbacks.curvature import HessianMonitor
from callbacks.probes import LayerProbes
from callbacks.progress import Progress

__all__ = ["HessianMonitor", "LayerProbes", "Progress"]
