"""A model that fails to load, or loads only in part, ends in one line."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformers import PreTrainedModel

from datamodules import InputError


@contextmanager
def loading(name: str, flag: str = "--model.name") -> Iterator[None]:
    """Turns a failure to load a model into one line."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # PEFT would leave those untrained
            yield
    except InputError:
        raise
    except (UserWarning, RuntimeError) as error:
        if not re.search("missing adapter keys|size mismatch|ignore_mismatched_sizes", str(error)):
            raise
        raise _unfit(name) from error
    except (OSError, ValueError, SafetensorError) as error:
        if isinstance(error.__cause__, GatedRepoError):
            cause = "it is gated. Accept its licence on the hub, then run `hf auth login`."
        elif "trust_remote_code" in str(error):
            cause = "it brings code of its own. If you trust that code, pass --model.trust_remote_code true."
        elif Path(name).exists():
            cause = str(error).strip().splitlines()[0]
        else:
            cause = f"there is no such folder, and the hub has no such model or is out of reach. Check {flag}."
        raise InputError(f"Cannot load the model {name!r}: {cause}") from error


def load_whole(kind: Any, name: str, **options: Any) -> PreTrainedModel:
    """`from_pretrained`, which by itself draws any missing weight at random."""
    model, found = kind.from_pretrained(name, output_loading_info=True, **options)
    if found["missing_keys"]:
        raise _unfit(name, f": {min(found['missing_keys'])} is missing")
    return model


def _unfit(name: str, detail: str = "") -> InputError:
    return InputError(f"The weights in {name} are damaged, or are another model's{detail}.")
