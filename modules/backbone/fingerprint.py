"""A cheap digest of a model's stored weights, by which an adapter or a checkpoint knows its base."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

# Exports and checkpoints store fingerprints, so these must not change.
_WINDOWS = 32
_WINDOW_LENGTH = 2048


def fingerprint_weights(files: Sequence[Path]) -> str:
    """Hash each tensor's name, shape and values: all values up to 65,536, and otherwise 32 evenly spaced windows.

    It is read from the files, so it is the same in any dtype, on any device, quantised or sharded. It also stays the
    same when the files are copied, split differently or saved in a wider type.
    """
    digests = {}
    for file in files:
        for name, tensor in _stored_tensors(file):
            values = _sample(tensor.flatten()).float().numpy()
            digests[name] = sha256(f"{name}{tuple(tensor.shape)}".encode() + values.tobytes()).digest()
    return sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()[:32]


def _stored_tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield a file's tensors by name. They are mapped into memory, so only the sampled parts are read from the disk."""
    if file.suffix != ".safetensors":
        yield from load_state_dict(str(file)).items()
        return
    with safe_open(file, "pt") as stored:
        for name in stored.offset_keys():
            yield name, stored.get_tensor(name)


def _sample(values: Tensor) -> Tensor:
    if len(values) <= _WINDOWS * _WINDOW_LENGTH:
        return values
    last_start = len(values) - _WINDOW_LENGTH
    starts = [last_start * window // (_WINDOWS - 1) for window in range(_WINDOWS)]
    return torch.cat([values[start : start + _WINDOW_LENGTH] for start in starts])
