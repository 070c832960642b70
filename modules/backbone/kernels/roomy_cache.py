"""A KV cache with room to spare. Transformers' dynamic one is copied whole for every new token."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from modules.backbone.kernels.switch import fast_paths_enabled

SPARE_STEPS = 32  # so a step copies a thirty-second of the cache, on average


def give_room(cache: Cache) -> None:
    """Change the class of a cache's plain layers to `RoomyLayer`, in place, unless fast paths are off."""
    for layer in getattr(cache, "layers", ()) if fast_paths_enabled() else ():
        if type(layer) is DynamicLayer:
            layer.__class__ = RoomyLayer


class RoomyLayer(DynamicLayer):
    """A layer whose keys and values are the start of longer tensors. Attention sees only that start."""

    _key_store: Tensor | None = None
    _value_store: Tensor | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.keys is None or self.values is None or torch.is_grad_enabled():
            return super().update(key_states, value_states, *args, **kwargs)
        self.keys, self._key_store = _append(self.keys, key_states, self._key_store)
        self.values, self._value_store = _append(self.values, value_states, self._value_store)
        return self.keys, self.values


def _append(held: Tensor, new: Tensor, store: Tensor | None) -> tuple[Tensor, Tensor]:
    """Join two tensors, [rows, heads, width, dim], in `store` or a new one. Return the result and its store."""
    held_width = held.shape[-2]
    width = held_width + new.shape[-2]
    if store is None or store.data_ptr() != held.data_ptr() or store.shape[-2] < width:
        store = held.new_empty(*held.shape[:-2], width + SPARE_STEPS * new.shape[-2], held.shape[-1])
        store[..., :held_width, :] = held
    store[..., held_width:width, :] = new
    return store[..., :width, :], store
