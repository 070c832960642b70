"""One copy of a causal LM's weights, trained whole or through a LoRA adapter that can be switched off."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from lightning_utilities import apply_to_collection
from peft import PeftModel, get_peft_model
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedModel

from datamodules import InputError
from datamodules.batching import Rows, Targets
from modules.backbone.adapter_copies import add_frozen_copy
from modules.backbone.forwards import replaced_forwards
from modules.backbone.head import exact_token_logits, log_softmax, widen_head
from modules.backbone.kernels.chunks import can_chunk_logits, chunked_log_probs
from modules.backbone.kernels.compiled import compiled_blocks
from modules.backbone.kernels.thin import thin_products
from modules.backbone.lora import LoRA, prepare_adapter_layers
from modules.backbone.masks import model_inputs
from modules.backbone.master_weights import round_on_use
from modules.backbone.peft_internals import (
    allowing_other_experts,
    is_lora_layer,
    is_lora_name,
    reading_sharded_rows,
    switch_adapter,
)
from modules.backbone.saved_adapter import load_adapter, load_second_adapter
from modules.backbone.source import ModelSource
from modules.backbone.taps import Taps
from modules.backbone.towers import tower_parameters
from modules.ranks import is_sharded

# The adapters' names, which checkpoints and exports store.
TRAINED = "default"
FROZEN = "frozen"  # a copy of the trained one, as a reference
INITIAL = "initial"  # what PiSSA or OLoRA took out of the base weights; with it, the model is the base model
SECOND = "decoder"


class Backbone(nn.Module):
    """A Hugging Face causal LM with its adapters, which runs packed rows.

    A slot is a token's index in the flattened rows. Logits are computed only at the slots that a caller names.

    Args:
        model: The base model. It may be a causal LM's sequence classifier, which has a head in place of logits.
        adapter: A new adapter's shape, or the folder of a saved one. Either freezes the model; with None, all trains.
        gradient_checkpointing: Recompute each block in the backward pass, in place of storing its activations.

    Attributes:
        compiles: Whether the passes that train run their blocks through `torch.compile`.
    """

    network: PeftModel | PreTrainedModel

    def __init__(
        self, model: PreTrainedModel, adapter: LoRA | str | None, gradient_checkpointing: bool = False
    ) -> None:
        super().__init__()
        self.taps = Taps(model)
        self.gradient_checkpointing = gradient_checkpointing
        self.compiles = False
        self.network = model
        self.untrained_tensors: dict[str, Tensor] = {}  # of a saved adapter, which its export passes on
        self._base_model_adapter: str | None = None  # the adapter that gives the base model back, if it takes one
        if isinstance(adapter, LoRA):
            with reading_sharded_rows():
                self.network = get_peft_model(model, adapter.config(model, self.taps.blocks))
        elif adapter:
            self._load_saved_adapter(model, adapter)
        for weight in tower_parameters(model):
            weight.requires_grad_(False)
        self._adapter_layers = prepare_adapter_layers(model)
        self._active_adapter: str | None = TRAINED
        self._base_linear_layers = [
            module for name, module in model.named_modules() if type(module) is nn.Linear and not is_lora_name(name)
        ]
        head = model.get_output_embeddings()
        if head is not None:
            widen_head(head)
        _exclude_cudnn_attention()
        self._cache_argument = _cache_argument(model)
        self.train()  # Hugging Face loads a model in eval mode, and Lightning would leave it so

    @classmethod
    def of(cls, source: ModelSource, dtype: torch.dtype, **options: Any) -> "Backbone":
        """Load a model or an export frozen and in eval mode, with no new adapter. `options` go to `from_pretrained`."""
        quantised = bool(source.adapter) and source.settings.get("tuning") == "qlora"
        base = source.load_base(dtype, quantised=quantised, **options)
        return cls(base, source.adapter).requires_grad_(False).eval()

    @property
    def model(self) -> PreTrainedModel:
        """The Hugging Face model. Any adapter's layers are inside it."""
        network = self.network
        return cast(PreTrainedModel, network.get_base_model()) if isinstance(network, PeftModel) else network

    @property
    def sharded(self) -> bool:
        """Whether ZeRO-3 holds the weights, in which case all ranks must run the same passes."""
        return is_sharded(next(self.parameters()))

    def adapter(self, on: bool) -> AbstractContextManager[None]:
        """Run with or without the adapter. Unlike PEFT's own switch, this leaves `requires_grad` alone."""
        if not on:
            self._require_frozen_base()
        return self._using_adapter(TRAINED if on else self._base_model_adapter)

    def freeze_adapter_copy(self) -> None:
        """Keep a frozen copy of the adapter's present weights, on the same base weights, for `frozen_adapter`."""
        self._require_frozen_base()
        add_frozen_copy(cast(PeftModel, self.network), TRAINED, FROZEN, {})
        round_on_use(self.model)
        self._adapter_layers = prepare_adapter_layers(self.network)

    def frozen_adapter(self) -> AbstractContextManager[None]:
        """Run with the copy that `freeze_adapter_copy` made, in place of the trained adapter."""
        return self._using_adapter(FROZEN)

    def add_second_adapter(self, adapter: LoRA | str) -> None:
        """Add another trained adapter, for `second_adapter`: a new one, or the one in an export's folder."""
        network = cast(PeftModel, self.network)
        with allowing_other_experts(network, TRAINED):
            if isinstance(adapter, LoRA):
                network.add_adapter(SECOND, adapter.config(self.model, self.taps.blocks))
            else:
                load_second_adapter(network, f"{adapter}/{SECOND}", SECOND)
        self._adapter_layers = prepare_adapter_layers(network)
        for name, weight in network.named_parameters():
            if is_lora_name(name):
                weight.requires_grad_()
                weight.data = weight.data.to(torch.promote_types(weight.dtype, torch.float32))

    def second_adapter(self) -> AbstractContextManager[None]:
        """Run with the adapter of `add_second_adapter`, in place of the first."""
        return self._using_adapter(SECOND)

    def states(self, rows: Rows, layer: int) -> Tensor:
        """Return the residual stream at `layer`, [rows, width, hidden]. No later block runs."""
        with self._training_pass():
            return self.taps.run(rows, [layer])[layer]

    def logits(self, rows: Rows, slots: Tensor) -> Tensor:
        """Return the logits at `slots`, [slots, vocabulary]. The output layer runs nowhere else."""
        with self._logits_only_at(slots), self._training_pass():
            return self.model(**self.inputs(rows), use_cache=False).logits[0]

    def final_states(self, rows: Rows, slots: Tensor) -> Tensor:
        """Return the states after the final norm at `slots`, [slots, hidden], which are what a head reads."""
        with self._training_pass():
            output = self.model.base_model(**self.inputs(rows), use_cache=False)
        return output.last_hidden_state.flatten(0, 1)[slots]

    def log_probs(self, rows: Rows, targets: Targets) -> Tensor:
        """Return each target token's log-probability, [tokens], in at least float32."""
        return self.log_probs_and_states(rows, targets)[0]

    def log_probs_and_states(self, rows: Rows, targets: Targets, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return `log_probs`, and the final states at the targets' slots, [slots, hidden], from one forward pass."""
        config = self.model.config
        head = self.model.get_output_embeddings()
        if can_chunk_logits(config):
            states = self.final_states(rows, targets.slots)
            soft_cap = getattr(config, "final_logit_softcapping", None)
            return chunked_log_probs(head, states, targets, soft_cap, temperature), states
        head_inputs = []
        with head.register_forward_hook(lambda _, inputs, __: head_inputs.append(inputs[0][0])):
            logits = self.logits(rows, targets.slots)
        return log_softmax(logits, temperature)[targets.index, targets.tokens], head_inputs[0]

    def comparing(self, tokens: Tensor) -> AbstractContextManager[None]:
        """Keep these tokens' logits from being rounded to the model's precision, so as to choose among them."""
        return exact_token_logits(self.model.get_output_embeddings(), tokens.unique())

    def extend(self, inputs: dict[str, Any], slots: Tensor, cache: Cache | None) -> tuple[Tensor, Cache]:
        """Run tokens that follow those in `cache`. Return the logits, [slots, vocabulary], and the longer cache."""
        with self._logits_only_at(slots), thin_products(self._base_linear_layers, inputs["input_ids"].numel()):
            output = self.model(**inputs, **{self._cache_argument: cache}, use_cache=True)
        return output.logits[0], getattr(output, self._cache_argument)

    def inputs(self, rows: Rows) -> dict[str, Any]:
        """Return the model's keyword arguments for these rows."""
        return model_inputs(self.model, rows)

    def _load_saved_adapter(self, model: PreTrainedModel, folder: str) -> None:
        loaded = load_adapter(model, folder)
        self.network = loaded.network
        self.untrained_tensors = loaded.untrained
        if loaded.initial:
            add_frozen_copy(loaded.network, TRAINED, INITIAL, loaded.initial)
            self._base_model_adapter = INITIAL
        round_on_use(model)

    def _require_frozen_base(self) -> None:
        config = self.network.peft_config[TRAINED] if isinstance(self.network, PeftModel) else None
        if getattr(config, "bias", "none") != "none":
            raise InputError(
                "This adapter trains the base model's biases, so no frozen model can share its weights. "
                "Merge it with PEFT's merge_and_unload, and name the result."
            )

    @contextmanager
    def _using_adapter(self, adapter: str | None) -> Iterator[None]:
        previous = self._active_adapter
        self._switch_adapter(adapter)
        try:
            yield
        finally:
            self._switch_adapter(previous)

    def _switch_adapter(self, adapter: str | None) -> None:
        if adapter == self._active_adapter:
            return
        self._active_adapter = adapter
        for layer in self._adapter_layers:
            # The initial adapter only makes up the base weights, so the base model's own modules and rows go with it.
            enabled = is_lora_layer(layer) if adapter == INITIAL else adapter is not None
            switch_adapter(layer, adapter or TRAINED, enabled)

    @contextmanager
    def _logits_only_at(self, slots: Tensor) -> Iterator[None]:
        """Narrow the head's input to `slots`, which keeps what the model does to its logits, such as soft-capping."""

        def select_slots(head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            states = inputs[0]
            return states.flatten(0, 1)[None, slots.to(states.device)]

        with self.model.get_output_embeddings().register_forward_pre_hook(select_slots):
            yield

    @contextmanager
    def _training_pass(self) -> Iterator[None]:
        """Compile and checkpoint the blocks as asked. ZeRO-3's hooks inside a block cannot be compiled."""
        compiles = self.compiles and self.training and torch.is_grad_enabled() and not self.sharded
        with compiled_blocks(list(self.taps.blocks)) if compiles else nullcontext(), self._checkpointed():
            yield

    def _checkpointed(self) -> AbstractContextManager[None]:
        """Checkpoint each block's `forward` inside the context, if gradient checkpointing is on.

        Recomputation happens in the backward pass, when the caller's contexts have ended. So it is given the adapter
        that is active here. Taps are hooks around `forward`, and stay outside what is recomputed.
        """
        if not (self.gradient_checkpointing and torch.is_grad_enabled()):
            return nullcontext()
        adapter = self._active_adapter

        def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._using_adapter(adapter):
                return forward(*args, **kwargs)

        def run_sharded(*args: Any, **kwargs: Any) -> Any:
            # This product sets off recomputation before the backward pass enters any module of the block. Later,
            # ZeRO-3 would release that module's weights under it.
            return apply_to_collection(run(*args, **kwargs), Tensor, lambda output: output * output.new_ones(()))

        def checkpointed(*args: Any, **kwargs: Any) -> Any:
            if self.sharded:  # the determinism check fails on weights that ZeRO-3 has released
                return checkpoint(run_sharded, *args, use_reentrant=False, determinism_check="none", **kwargs)
            return checkpoint(run, *args, use_reentrant=False, **kwargs)

        return replaced_forwards(list(self.taps.blocks), checkpointed)


def _cache_argument(model: PreTrainedModel) -> str:
    """Return the name under which the model takes and returns its cache. Recurrent models have names of their own."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")


def _exclude_cudnn_attention() -> None:
    """Leave SDPA its flash, memory-efficient and math backends, for the whole process.

    On an H100 or later it would prefer cuDNN's, which has been reported to give NaN gradients under a mask and corrupt
    decoding. A context would not do: a checkpointed block is recomputed after its caller's contexts have ended.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)
