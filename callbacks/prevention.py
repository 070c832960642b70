"""Preventative steering (Chen et al., arXiv 2507.21509): adding a trait's direction while training."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from lightning import Callback, LightningModule, Trainer

from datamodules.errors import InputError, setting
from modules.backbone import Backbone, Taps
from modules.traits.trait import load_traits


class TraitPrevention(Callback):
    """Adds traits' vectors at every token of each training step, so that the weights need not learn them.

    Validation, checkpoints and exports are without the vectors. List it after any monitor, which measures as a step
    begins. PPO and GRPO sample their rounds under the vectors, and the reference gets them too.

    Args:
        paths: Saved vectors, or folders of `beliefs vector` runs.
        alpha: The multiple of each to add.
        any_model: Accept vectors that were made for a model of another name.
    """

    def __init__(self, paths: Sequence[str], alpha: float, any_model: bool = False) -> None:
        if not math.isfinite(alpha):
            raise InputError(f"{setting('traits.prevent')} is a multiple of the vector, such as 2, not {alpha}.")
        self.traits = load_traits(paths)
        self.alpha = alpha
        self.any_model = any_model
        self._steering = ExitStack()

    def check(self, module: Any) -> None:
        """Refuse vectors that do not suit the module. This loads no weights."""
        for trait in self.traits:
            trait.require_fit(module, self.any_model)

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Refuse to be a callback of transformers' trainer, which calls this hook first. Lightning has no such hook."""
        raise InputError("TraitPrevention needs Lightning's trainer. Train with that, or with one of the recipes.")

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.check(module)
        backbones = [member for member in module.modules() if isinstance(member, Backbone)]
        self._taps = [backbone.taps for backbone in backbones] or [Taps(module)]

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        self._steering.close()  # a step that was skipped has had no end
        for taps in self._taps:
            for trait in self.traits:
                self._steering.enter_context(trait.steering.times(self.alpha).on(taps))

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, out: Any, batch: Any, index: int) -> None:
        self._steering.close()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._steering.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._steering.close()

    def state_dict(self) -> dict[str, Any]:
        return {"vectors": sorted(trait.digest for trait in self.traits), "alpha": self.alpha}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state != self.state_dict():
            raise InputError(
                f"The checkpoint was trained under other vectors, or at another strength ({state['alpha']:g}). "
                "Restore them, or start a new run from its export."
            )
