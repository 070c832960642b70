"""The curvature of a loss: Hessian-vector products, and what can be learnt from them."""

from modules.curvature.hessian import Hessian
from modules.curvature.lanczos import Eigenpairs, find_extremes
from modules.curvature.landscape import Grid
from modules.curvature.measurement import Curvature, CurvatureEstimator
from modules.curvature.objective import LossFunction
from modules.curvature.study import study_curvature
from modules.curvature.tracker import CurvatureTracker, Sample, measure_curvature

__all__ = [
    "Curvature",
    "CurvatureEstimator",
    "CurvatureTracker",
    "Eigenpairs",
    "Grid",
    "Hessian",
    "LossFunction",
    "Sample",
    "find_extremes",
    "measure_curvature",
    "study_curvature",
]
