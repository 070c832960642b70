"""The curvature of a loss: Hessian-vector products, and what can be learnt from them."""

from modules.curvature.hessian import Hessian, LossFunction
from modules.curvature.lanczos import Eigenpairs, find_extremes
from modules.curvature.landscape import Grid
from modules.curvature.measurement import Curvature, CurvatureEstimator
from modules.curvature.study import study_curvature
from modules.curvature.tracker import CurvatureTracker

__all__ = [
    "Curvature",
    "CurvatureEstimator",
    "CurvatureTracker",
    "Eigenpairs",
    "Grid",
    "Hessian",
    "LossFunction",
    "find_extremes",
    "study_curvature",
]
