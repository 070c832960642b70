"""LightningModules, and the torch that they are made of."""

from modules.backbone.subject import Subject
from modules.loss import Loss
from modules.sft import SFT
from modules.training.loss import LossModule
from modules.training.tuner import Tuner

__all__ = ["SFT", "Loss", "LossModule", "Subject", "Tuner"]
