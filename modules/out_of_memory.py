"""Telling by its type that an error means that memory ran out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)
_ALLOCATOR_MESSAGE = re.compile("out of memory|can't allocate memory")


@contextmanager
def typed_out_of_memory() -> Iterator[None]:
    """Raise `torch.OutOfMemoryError` for an allocation that fails inside the block, on any device.

    Only CUDA's allocator raises that type by itself. On a CPU torch raises a plain `RuntimeError`, which only its text
    tells from any other. Catch `OUT_OF_MEMORY` outside the block.
    """
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not _ALLOCATOR_MESSAGE.search(str(error)):
            raise
        typed = torch.OutOfMemoryError(str(error))
        for note in getattr(error, "__notes__", ()):
            typed.add_note(note)
        raise typed from error
