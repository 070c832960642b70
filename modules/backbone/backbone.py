"""One copy of a causal LM's weights, trained whole or through a LoRA adapter that can be switched off."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from lightning_utilities import apply_to_collection
from peft import PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedModel

from datamodules import InputError
from datamodules.batching import Rows, Targets
from modules.backbone.adapter_copies import add_frozen_copy, allowing_other_experts
from modules.backbone.end_tokens import reading_sharded_rows
from modules.backbone.head import chunked_log_probs, log_softmax, unrounded
from modules.backbone.kernels.attention import exclude_cudnn_attention
from modules.backbone.kernels.forwards import FEW_TOKENS, replaced_forwards, thin_products
from modules.backbone.kernels.wide import widen_head
from modules.backbone.lora import LoRA, adapted_layers
from modules.backbone.masks import TREE_ARCHITECTURES, tree_mask
from modules.backbone.master_weights import round_on_use
from modules.backbone.saved_adapter import load_adapter, load_second_adapter
from modules.backbone.source import ModelSource
from modules.backbone.taps import Taps
from modules.backbone.towers import tower_parameters

# These do nothing to their head's output but cap it softly, if at all. Any other computes its own logits, in one piece.
_PLAIN_HEADS = TREE_ARCHITECTURES | {"qwen3_5_text"}
TRAINED, FROZEN, INITIAL, SECOND = "default", "frozen", "initial", "decoder"  # the adapters' names


class Backbone(nn.Module):
    """Runs packed rows through a Hugging Face causal LM.

    Args:
        model: The base model. It may be a causal LM's sequence classifier, which has a head in place of logits.
        adapter: A new adapter's shape, or the folder of a saved one. Either freezes the model; with None, all trains.
        gradient_checkpointing: Recompute each block in the backward pass, in place of storing its activations.
    """

    network: PeftModel | PreTrainedModel

    def __init__(
        self, model: PreTrainedModel, adapter: LoRA | str | None, gradient_checkpointing: bool = False
    ) -> None:
        super().__init__()
        self.taps = Taps(model)
        self.gradient_checkpointing = gradient_checkpointing
        self.network = model
        self.untrained_tensors: dict[str, Tensor] = {}  # of a saved adapter, which its export passes on
        self._without_adapter: str | None = None  # the adapter that gives the base model back, if it takes one
        if isinstance(adapter, LoRA):
            with reading_sharded_rows():
                self.network = get_peft_model(model, adapter.config(model, self.taps.blocks))
        elif adapter:
            loaded = load_adapter(model, adapter)
            self.network, self.untrained_tensors = loaded.network, loaded.untrained
            if loaded.initial:
                add_frozen_copy(loaded.network, TRAINED, INITIAL, loaded.initial)
                self._without_adapter = INITIAL
            round_on_use(model)
        for weight in tower_parameters(model):
            weight.requires_grad_(False)
        self._adapted = adapted_layers(model)
        self._adapter: str | None = TRAINED
        self._linear = [each for name, each in model.named_modules() if type(each) is nn.Linear and "lora_" not in name]
        for layer in (model.get_output_embeddings() or nn.Identity()).modules():  # an adapter may wrap it
            if layer in self._linear:
                widen_head(layer)
        exclude_cudnn_attention()
        accepted = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")
        self.train()  # Hugging Face loads a model in eval mode, and Lightning would leave it so

    @classmethod
    def of(cls, source: ModelSource, dtype: torch.dtype, **options: Any) -> "Backbone":
        """A model or an export as it is, only to read."""
        quantised = bool(source.adapter) and source.settings.get("tuning") == "qlora"
        return cls(source.load_base(dtype, quantised=quantised, **options), source.adapter).requires_grad_(False).eval()

    @property
    def model(self) -> PreTrainedModel:
        network = self.network
        return cast(PreTrainedModel, network.get_base_model()) if isinstance(network, PeftModel) else network

    @property
    def sharded(self) -> bool:
        """Whether ZeRO-3 holds the weights, in which case all ranks must run the same passes."""
        return hasattr(next(self.parameters()), "ds_id")

    def adapter(self, on: bool) -> AbstractContextManager[None]:
        """Run with or without the adapter. Unlike PEFT's own switch, this leaves `requires_grad` alone."""
        if not on:
            self._require_frozen_base()
        return self._using(TRAINED if on else self._without_adapter)

    def freeze_adapter_copy(self) -> None:
        """Keep the adapter as it is now, on the same base weights, for `frozen_adapter`."""
        self._require_frozen_base()
        add_frozen_copy(cast(PeftModel, self.network), TRAINED, FROZEN, {})
        round_on_use(self.model)
        self._adapted = adapted_layers(self.network)

    def add_second_adapter(self, adapter: LoRA | str) -> None:
        """One more that trains, for `second_adapter`: a new one, or that in an export's folder."""
        network = cast(PeftModel, self.network)
        with allowing_other_experts(network, TRAINED):
            if isinstance(adapter, LoRA):
                network.add_adapter(SECOND, adapter.config(self.model, self.taps.blocks))
            else:
                load_second_adapter(network, f"{adapter}/{SECOND}", SECOND)
        self._adapted = adapted_layers(network)
        for name, weight in network.named_parameters():
            if ".lora_" in name:
                weight.requires_grad_().data = weight.data.to(torch.promote_types(weight.dtype, torch.float32))

    def second_adapter(self) -> AbstractContextManager[None]:
        return self._using(SECOND)

    def frozen_adapter(self) -> AbstractContextManager[None]:
        return self._using(FROZEN)

    def states(self, rows: Rows, layer: int) -> Tensor:
        """[rows, width, hidden] at `layer`. No later block runs."""
        with self.taps.stop_after(layer), self.taps.read([layer]) as states, self._checkpointed():
            self.model.base_model(**self.inputs(rows), use_cache=False)
        return states[layer]

    def logits(self, rows: Rows, slots: Tensor) -> Tensor:
        """[slots, vocabulary]. The output layer runs nowhere else."""
        with self._only_at(slots), self._checkpointed():
            return self.model(**self.inputs(rows), use_cache=False).logits[0]

    def final_states(self, rows: Rows, slots: Tensor) -> Tensor:
        """[slots, hidden], after the final norm: what a head reads."""
        with self._checkpointed():
            return self.model.base_model(**self.inputs(rows), use_cache=False).last_hidden_state.flatten(0, 1)[slots]

    def log_probs(self, rows: Rows, targets: Targets) -> Tensor:
        """[tokens]: each target's log-probability, in at least single precision."""
        return self.log_probs_and_states(rows, targets)[0]

    def log_probs_and_states(self, rows: Rows, targets: Targets, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Also the final states at the targets' slots, [slots, hidden], from the same pass."""
        config, head = self.model.config, self.model.get_output_embeddings()
        if config.model_type in _PLAIN_HEADS:
            states, soft_cap = self.final_states(rows, targets.slots), getattr(config, "final_logit_softcapping", None)
            return chunked_log_probs(head, states, targets, soft_cap, temperature), states
        read = []
        with head.register_forward_hook(lambda _, inputs, __: read.append(inputs[0][0])):
            logits = self.logits(rows, targets.slots)
        return log_softmax(logits, temperature)[targets.index, targets.tokens], read[0]

    def comparing(self, tokens: Tensor) -> AbstractContextManager[None]:
        """For choosing among these tokens: their logits are not rounded to the model's precision."""
        return unrounded(self.model.get_output_embeddings(), tokens.unique())

    def extend(self, inputs: dict[str, Any], slots: Tensor, cache: Cache | None) -> tuple[Tensor, Cache]:
        """Run tokens that follow those in `cache`. Returns [slots, vocabulary] logits, and the longer cache."""
        with self._only_at(slots), thin_products(self._linear if inputs["input_ids"].numel() <= FEW_TOKENS else []):
            output = self.model(**inputs, **{self._cache_name: cache}, use_cache=True)
        return output.logits[0], getattr(output, self._cache_name)

    def inputs(self, rows: Rows) -> dict[str, Any]:
        """The model's keyword arguments for these rows."""
        positions = rows.position_ids
        if rows.layout == "flat" and not rows.padded_left:
            return {"input_ids": rows.input_ids}  # no token sees what follows it, so trailing padding needs no mask
        if rows.layout == "flat":
            mask: Any = (rows.subtree_ends > 0).long()
        else:
            mask = tree_mask(self.model.config, rows.visibility(), positions, positions, self.model.dtype)
        return {"input_ids": rows.input_ids, "position_ids": positions, "attention_mask": mask}

    def _require_frozen_base(self) -> None:
        config = self.network.peft_config[TRAINED] if isinstance(self.network, PeftModel) else None
        if getattr(config, "bias", "none") != "none":
            raise InputError(
                "This adapter trains the base model's biases, so no frozen model can share its weights. "
                "Merge it with PEFT's merge_and_unload, and name the result."
            )

    @contextmanager
    def _using(self, adapter: str | None) -> Iterator[None]:
        before = self._adapter
        self._switch_adapter(adapter)
        try:
            yield
        finally:
            self._switch_adapter(before)

    def _switch_adapter(self, adapter: str | None) -> None:
        if adapter != self._adapter:
            self._adapter = adapter
            for layer in self._adapted:
                off = adapter is None or (adapter == INITIAL and not isinstance(layer, LoraLayer))
                layer._disable_adapters, layer._active_adapter = off, [adapter or TRAINED]

    @contextmanager
    def _only_at(self, slots: Tensor) -> Iterator[None]:
        # Narrowing the head's input keeps whatever the model does to its logits afterwards, such as soft-capping.
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(
            lambda _, inputs: inputs[0].flatten(0, 1)[None, slots.to(inputs[0].device)]
        ):
            yield

    def _checkpointed(self) -> AbstractContextManager[None]:
        """Checkpoint each block's `forward`.

        Recomputation happens in the backward pass, when the caller's contexts have ended. So it gets the adapter's
        state of now; and taps, being hooks around `forward`, stay outside what is recomputed.
        """
        blocks = list(self.taps.blocks) if self.gradient_checkpointing and torch.is_grad_enabled() else []
        adapter = self._adapter

        def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._using(adapter):
                return forward(*args, **kwargs)

        def run_sharded(*args: Any, **kwargs: Any) -> Any:
            # This product sets off recomputation before the backward pass enters any module of the block. Later,
            # ZeRO-3 would release that module's weights under it.
            return apply_to_collection(run(*args, **kwargs), Tensor, lambda output: output * output.new_ones(()))

        def checkpointed(*args: Any, **kwargs: Any) -> Any:
            if self.sharded:  # the check fails on weights that ZeRO-3 has released
                return checkpoint(run_sharded, *args, use_reentrant=False, determinism_check="none", **kwargs)
            return checkpoint(run, *args, use_reentrant=False, **kwargs)

        return replaced_forwards(blocks, checkpointed)
