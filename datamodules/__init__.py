"""Files in, batches out."""

from datamodules.errors import InputError
from datamodules.probing import ProbeSet

__all__ = ["InputError", "ProbeSet"]
