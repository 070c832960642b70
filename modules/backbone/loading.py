"""A model that fails to load, or loads only in part, ends in one line that names the cause."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError
from transformers import PreTrainedModel

from datamodules import InputError

_UNWRITABLE = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EROFS))))


@contextmanager
def loading(name: str, flag: str = "--model.name") -> Iterator[None]:
    """Turns a failure to load a model into one line."""
    try:
        yield
    except InputError:
        raise
    except RuntimeError as error:
        if _UNWRITABLE.search(str(error)):  # from the hub's Xet client
            raise InputError(f"Cannot load the model {name!r}: {_cause(error, name, flag)}") from error
        if not re.search("(missing|unexpected) adapter keys|size mismatch|ignore_mismatched_sizes", str(error)):
            raise
        raise unfit(name) from error
    except (OSError, ValueError, SafetensorError, EntryNotFoundError) as error:
        raise InputError(f"Cannot load the model {name!r}: {_cause(error, name, flag)}") from error


def load_whole(kind: Any, name: str, **options: Any) -> PreTrainedModel:
    """`from_pretrained`, which by itself draws any missing weight at random, and on a GPU fetches hub kernels."""
    options.setdefault("use_kernels", False)
    model, found = kind.from_pretrained(name, output_loading_info=True, **options)
    if found["missing_keys"]:
        raise unfit(name, f": {min(found['missing_keys'])} is missing")
    if surplus := _surplus_weights(model, found["unexpected_keys"]):
        raise unfit(name, f": its config.json has no place for {min(surplus)}")
    return model


def _surplus_weights(model: PreTrainedModel, unexpected: Iterable[str]) -> list[str]:
    """Stored weights of the blocks that the model left out. Another head, or blocks that draft tokens, may be left."""
    if getattr(model.config, "num_nextn_predict_layers", 0):
        return []
    in_blocks = re.compile(rf"{model.base_model_prefix}\.(language_model\.)?(layers|h)\.\d+\..*(weight|proj\.bias)")
    return list(filter(in_blocks.fullmatch, unexpected))


def unfit(name: str, detail: str = "") -> InputError:
    return InputError(f"The weights in {name} are damaged, or are another model's{detail}.")


def _cause(error: BaseException, name: str, flag: str) -> str:
    """What went wrong and what to do. The libraries wrap the first error in vaguer ones, so the whole chain is read."""
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    text = " ".join(map(str, chain))

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    if unwritable := _UNWRITABLE.search(text):
        return f"{unwritable[0]}. Make room, or set HF_HOME to a folder on another disk."
    if caused_by(GatedRepoError):
        return "it is gated. Accept its licence on the hub, then run `hf auth login`."
    if caused_by(RevisionNotFoundError):
        return "it has no such revision. Check --model.revision."
    if caused_by(RepositoryNotFoundError, HFValidationError) and not Path(name).exists():
        return f"there is no such folder, and the hub has no such model, or it is private. Check {flag}."
    for link in chain:
        if isinstance(link, HfHubHTTPError) and not isinstance(link, EntryNotFoundError):
            if link.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
                return "the hub is limiting your requests (HTTP 429). Wait, or run `hf auth login` for a higher limit."
            return f"the hub answered HTTP {link.response.status_code}. Check {flag} and your token, or try later."
    if caused_by(LocalEntryNotFoundError):
        return f"there is no such folder, the hub is out of reach, and the cache lacks it. Check {flag}."
    if caused_by(EntryNotFoundError):
        return f"that repository holds neither a transformers model nor a PEFT adapter. Check {flag}."
    if unknown := re.search(r"model type `(.+?)` but Transformers does not recognize", text):
        return f"transformers {transformers.__version__} does not know its type, {unknown[1]}. Upgrade transformers."
    if "trust_remote_code" in text:
        return "it brings code of its own. If you trust that code, pass --model.trust_remote_code true."
    return str(error).strip().partition("\n")[0]
