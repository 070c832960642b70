"""LightningModules, and the torch that they are made of."""

from modules.backbone.subject import Subject
from modules.sft import SFT
from modules.training.loss import Loss, LossModule
from modules.training.tuner import Tuner

__all__ = ["SFT", "Loss", "LossModule", "Subject", "Tuner"]
