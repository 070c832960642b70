"""LightningModules, and the torch that they are made of."""

from modules.loss import Loss, LossModule
from modules.sft import SFT
from modules.subject import Subject
from modules.tuner import Tuner

__all__ = ["SFT", "Loss", "LossModule", "Subject", "Tuner"]
