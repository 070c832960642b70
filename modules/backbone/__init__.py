"""The one place that loads a causal LM, knows where its blocks are, and runs rows through it."""

from modules.backbone.backbone import Backbone
from modules.backbone.generation import Branches, Sampler, generate
from modules.backbone.lora import LoRA
from modules.backbone.source import ModelSource
from modules.backbone.taps import Taps

__all__ = ["Backbone", "Branches", "LoRA", "ModelSource", "Sampler", "Taps", "generate"]
