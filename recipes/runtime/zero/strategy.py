"""Lightning's DeepSpeed strategy, made to take the same steps and write the same checkpoints as a single process."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from datamodules import InputError
from modules.backbone.peft_internals import is_adapter_name
from modules.lightning_internals import HookedDeepSpeedStrategy
from modules.masters import Masters, WholeMatrices
from modules.ranks import is_sharded
from modules.training.loss import NotFinite
from recipes.runtime.zero.config import settle_config


class ZeRO(HookedDeepSpeedStrategy):
    """DeepSpeed's ZeRO as a Lightning strategy, which takes the arguments of `DeepSpeedStrategy`.

    A checkpoint is one file of whole tensors, which any strategy on any number of ranks resumes from. The first
    rank's host memory must hold it: the trained weights and their optimiser state.
    """

    def __init__(self, *, on_cpu: bool = False, **kwargs: Any) -> None:
        if not find_spec("deepspeed"):
            raise InputError('DeepSpeed is not installed. It runs on Linux: pip install "deepspeed~=0.20.3".')
        if on_cpu:
            os.environ["DS_ACCELERATOR"] = "cpu"  # read as DeepSpeed is imported
        super().__init__(**kwargs)
        self._engine: Any = None
        self._masters: Masters | None = None

    def settle(self, trainer: Trainer, batch_size: int) -> None:
        """Complete and check the configuration. This needs no other rank, so a mistake shows before they start."""
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

        _require_first_devices(self.parallel_devices or [])
        assert self.config is not None
        self.config = settle_config(
            self.config,
            batch_size=batch_size,
            accumulation=trainer.accumulate_grad_batches,
            ranks=trainer.world_size,
            clipping=trainer.gradient_clip_val or 0.0,
            precision=trainer.precision,
        )
        try:
            DeepSpeedZeroConfig(**self.config["zero_optimization"])
        except ValueError as error:
            cause = ": ".join(line.split("[")[0].strip() for line in str(error).splitlines()[1:3])
            raise InputError(f"DeepSpeed refuses the configuration's zero_optimization.{cause}.") from error
        self.config_is_final = True

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)  # the base class refuses CPUs

    def setup_distributed(self) -> None:
        import deepspeed

        DDPStrategy.setup_distributed(self)
        # On CPUs DeepSpeed would compile an all-reduce in shared memory, which takes minutes and assumes one node.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.init_deepspeed_distributed()

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Make `from_pretrained` shard each weight as it is made, inside the context.

        Under `zero.Init` it would fail.
        """
        if not self.config_is_final:
            trainer = self._module.trainer
            self.settle(trainer, trainer.datamodule.batch_size)
        _alive = HfDeepSpeedConfig(self.config)
        try:
            yield
        finally:
            unset_hf_deepspeed_config()

    def init_deepspeed(self) -> None:
        if self._module.trainer.training:
            super().init_deepspeed()
        elif self._engine is not None:
            self.model = self._engine
        elif self.zero_stage_3:
            self.model, _ = self.create_engine(self._module, None)
        else:  # stages 1 and 2 shard nothing that evaluation needs
            self._cast_trained_weights()
            self.model_to_device()

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        # Lightning has divided by the accumulation count already.
        return super().backward(closure_loss, optimizer, *args, scale_wrt_gas=False, **kwargs)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().optimizer_step(*args, **kwargs)
        if getattr(self._engine.optimizer, "overflow", False):  # DeepSpeed would skip the step without a word
            raise NotFinite(f"The gradient at step {self._module.global_step + 1}")
        return output

    def teardown(self) -> None:
        """Leave the weights where the engine put them, for the test and the export that follow."""

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Return the trained weights in float32, on the first rank. All ranks must call this."""
        assert self._masters is not None, "only training has weights to save"
        return dict(zip(self._trained(), self._masters.collect(), strict=False))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        assert self._masters is not None
        return self._masters.optimizer_state()

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        DDPStrategy.save_checkpoint(self, *args, **kwargs)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return dict(torch.load(checkpoint_path, "cpu", weights_only=True, mmap=True))  # a node's ranks share the pages

    @torch.no_grad()
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        from deepspeed.runtime.zero import GatheredParameters

        for name, weight in self._trained().items():
            with GatheredParameters([weight], modifier_rank=0) if is_sharded(weight) else nullcontext():
                weight.copy_(checkpoint["state_dict"][name])

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._masters is not None
        (saved,) = checkpoint["optimizer_states"]
        self._masters.restore([checkpoint["state_dict"][name] for name in self._trained()], saved)

    def create_engine(self, model: nn.Module, optimizer: Any, lr_scheduler: Any = None) -> tuple[Any, Any]:
        import deepspeed

        self._cast_trained_weights()
        if isinstance(optimizer, torch.optim.Muon):
            optimizer = WholeMatrices(optimizer)
            assert self.config is not None
            # Stage 3 steps the optimiser once for each sub-group, and Muon must see all gradients in one step.
            self.config["zero_optimization"]["sub_group_size"] = sys.maxsize
        self._engine, zero, _, _ = deepspeed.initialize(
            args=Namespace(device_rank=self.root_device.index or 0),
            config=self.config,
            model=model,
            optimizer=optimizer,
            lr_scheduler=lr_scheduler,
            dist_init_required=False,
        )
        if self.zero_stage_3:
            _gather_convolutions_with_their_parents(model)
        if optimizer is not None:
            self._masters = Masters(zero, list(self._trained().values()))
            if isinstance(optimizer, WholeMatrices):
                optimizer.attach(self._masters)
        return self._engine, zero

    def _cast_trained_weights(self) -> None:
        """Cast the adapter to bf16 under that precision.

        PEFT makes an adapter in float32. ZeRO wants one type throughout, and keeps the float32 copy itself.
        """
        if "bf16" in self.precision_plugin.precision:
            for name, weight in self._module.named_parameters():
                if weight.requires_grad or is_adapter_name(name):  # frozen copies too
                    weight.data = weight.data.bfloat16()

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self._module.named_parameters() if weight.requires_grad}

    @property
    def _module(self) -> Any:
        return self.lightning_module


def _require_first_devices(devices: list[torch.device]) -> None:
    """Refuse GPUs other than the first ones.

    DeepSpeed takes a rank's number for its GPU's, whichever GPU Lightning has given that rank.
    """
    indices = [device.index for device in devices if device.type == "cuda"]
    if indices != list(range(len(indices))):
        raise InputError(
            f"DeepSpeed cannot pick GPUs by index. Set CUDA_VISIBLE_DEVICES={','.join(map(str, indices))}, "
            f"and pass --trainer.devices {len(indices)}."
        )


def _gather_convolutions_with_their_parents(model: nn.Module) -> None:
    """Make ZeRO-3 gather a convolution's weights when its parent runs.

    Linear attention reads them without calling the convolution, which DeepSpeed sees only inside a training step.
    """
    from deepspeed.runtime.zero import register_external_parameter

    for parent in model.modules():
        for child in parent.children():
            for weight in child.parameters() if isinstance(child, nn.Conv1d) else ():
                register_external_parameter(parent, weight)
