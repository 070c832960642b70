"""CoSToM: an encoder taught through a frozen decoder to lay out what speakers believe, want and intend."""

from modules.costom.agent import Agent
from modules.costom.bridge import Bridge
from modules.costom.module import CoSToM
from modules.costom.scoring import Answered, Score, Scorecard

__all__ = ["Agent", "Answered", "Bridge", "CoSToM", "Score", "Scorecard"]
