"""Loading a model so that a failure, or a load of only part of it, ends in one line that names the cause."""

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

from datamodules.errors import InputError, setting
from modules.backbone.library_errors import (
    DiskUnwritable,
    NeedsRemoteCode,
    UnknownModelType,
    WeightsMismatch,
    with_type,
)


@contextmanager
def loading(name: str, argument: str | None = None) -> Iterator[None]:
    """Turn a failure to load the model `name` into an `InputError` of one line.

    Args:
        name: The model, as the user named it.
        argument: The argument that named it, as `setting` spells it. By default that of `model.name`.
    """
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, OSError, ValueError, SafetensorError, EntryNotFoundError) as error:
        typed_error = with_type(error)
        if isinstance(typed_error, WeightsMismatch):
            raise damaged_weights_error(name) from error
        if isinstance(error, RuntimeError) and not isinstance(typed_error, DiskUnwritable):
            raise
        explanation = _explain(error, name, argument or setting("model.name"))
        raise InputError(f"Cannot load the model {name!r}: {explanation}") from error


def load_whole(model_class: Any, name: str, **options: Any) -> PreTrainedModel:
    """Call `from_pretrained`, and refuse stored weights that lack any of the model's or have more blocks.

    By itself it would draw any missing weight at random, and on a GPU fetch kernels from the hub.
    """
    options.setdefault("use_kernels", False)
    model, loading_info = model_class.from_pretrained(name, output_loading_info=True, **options)
    if loading_info["missing_keys"]:
        raise damaged_weights_error(name, f": {min(loading_info['missing_keys'])} is missing")
    surplus = _surplus_weights(model, loading_info["unexpected_keys"])
    if surplus:
        raise damaged_weights_error(name, f": its config.json has no place for {min(surplus)}")
    return model


def damaged_weights_error(name: str, detail: str = "") -> InputError:
    return InputError(f"The weights in {name} are damaged, or are another model's{detail}.")


def _surplus_weights(model: PreTrainedModel, unexpected_keys: Iterable[str]) -> list[str]:
    """Return the stored weights of blocks that the model left out.

    It may leave out another head, and the blocks that draft tokens for multi-token prediction.
    """
    if getattr(model.config, "num_nextn_predict_layers", 0):
        return []
    in_blocks = re.compile(rf"{model.base_model_prefix}\.(language_model\.)?(layers|h)\.\d+\..*(weight|proj\.bias)")
    return list(filter(in_blocks.fullmatch, unexpected_keys))


def _explain(error: BaseException, name: str, argument: str) -> str:
    """Say what went wrong and what to do. The libraries wrap the first error in vaguer ones, so all causes are read."""
    causes = []
    link: BaseException | None = error
    while link is not None:
        causes.append(with_type(link))
        link = link.__cause__

    def cause_of_type(*error_types: type) -> BaseException | None:
        return next((cause for cause in causes if isinstance(cause, error_types)), None)

    if cause_of_type(DiskUnwritable):
        return f"{cause_of_type(DiskUnwritable)}. Make room, or set HF_HOME to a folder on another disk."
    if cause_of_type(GatedRepoError):
        return "it is gated. Accept its licence on the hub, then run `hf auth login`."
    if cause_of_type(RevisionNotFoundError):
        return f"it has no such revision. Check {setting('model.revision')}."
    if cause_of_type(RepositoryNotFoundError, HFValidationError) and not Path(name).exists():
        return f"there is no such folder, and the hub has no such model, or it is private. Check {argument}."
    for cause in causes:
        if isinstance(cause, HfHubHTTPError) and not isinstance(cause, EntryNotFoundError):
            if cause.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
                return "the hub is limiting your requests (HTTP 429). Wait, or run `hf auth login` for a higher limit."
            return f"the hub answered HTTP {cause.response.status_code}. Check {argument} and your token, or try later."
    if cause_of_type(LocalEntryNotFoundError):
        return f"there is no such folder, the hub is out of reach, and the cache lacks it. Check {argument}."
    if cause_of_type(EntryNotFoundError):
        return f"that repository holds neither a transformers model nor a PEFT adapter. Check {argument}."
    if cause_of_type(UnknownModelType):
        model_type = cause_of_type(UnknownModelType)
        return f"transformers {transformers.__version__} does not know its type, {model_type}. Upgrade transformers."
    if cause_of_type(NeedsRemoteCode):
        return f"it brings code of its own. If you trust that code, pass {setting('model.trust_remote_code', True)}."
    return str(error).strip().partition("\n")[0]
