"""What an instrument needs of the trainer that it runs in."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from datamodules import InputError
from datamodules.probing import ProbeSet
from modules.curvature import LossFunction


@dataclass(frozen=True)
class FixedBatches:
    """Batches that are the same at every measurement and on all ranks."""

    batches: Sequence[Any] = ()
    examples: int | None = None  # in all of them, where the lengths of their tensors would not tell


class Host(ABC):
    """A trainer, as an instrument sees it. All ranks make the same calls.

    Attributes:
        module: What is trained, without a strategy's wrapper.
        step: How many optimiser steps have been taken.
        is_training: False if the trainer only validates.
        device: This rank's.
        ranks_on_node: How many share the host's memory.
        optimizers: As the trainer holds them.
        max_grad_norm: The norm to which gradients are clipped, if any.
        tokenizer: The trainer's, if it has one.
    """

    module: nn.Module
    step: int
    is_training: bool
    device: torch.device
    ranks_on_node: int
    optimizers: Sequence[Any]
    max_grad_norm: float | None
    tokenizer: Any = None

    @abstractmethod
    def measuring(self) -> AbstractContextManager[Any]:
        """Return the context in which an instrument prepares and measures."""

    @abstractmethod
    def precision(self) -> AbstractContextManager[Any]:
        """Return the context in which the module computes as it does in training."""

    @abstractmethod
    def own_loss(self) -> LossFunction:
        """Return the loss that is trained, or refuse if the trainer cannot tell it."""

    @abstractmethod
    def fix_batches(self, count: int, size: int) -> FixedBatches:
        """Return up to `count` batches of the validation data."""

    @abstractmethod
    def place(self, batches: Sequence[Any]) -> list[Any]:
        """Return fixed batches as the loss takes them at the present weights, on the device."""

    @abstractmethod
    def log(self, metrics: dict[str, float], headline: dict[str, float]) -> None:
        """Send the metrics to the trainer's loggers, and the headline to the console."""

    def read_batches(self, path: str, count: int, size: int) -> Sequence[Any]:
        """Return up to `count` batches of a file in the validation data's format."""
        raise InputError("Only a glassfit data module can read `reference_path`. Pass reference=[...], with batches.")

    def probe_set(self) -> ProbeSet | None:
        """Return the labelled examples that the data or the module offers."""
        return None
