"""Files in, batches out."""

from datamodules.errors import InputError

__all__ = ["InputError"]
