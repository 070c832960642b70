"""Types for the failures that transformers, PEFT and the hub's client report only in a message's text.

This is the one place that reads those texts. Everything else tells the failures apart by type.
"""

import errno
import os
import re

_UNWRITABLE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_UNWRITABLE_TEXT = re.compile("|".join(map(os.strerror, _UNWRITABLE_ERRNOS)))
_MISMATCH_TEXT = re.compile("(missing|unexpected) adapter keys|size mismatch|ignore_mismatched_sizes")
_UNKNOWN_TYPE_TEXT = re.compile("model type `(.+?)` but Transformers does not recognize")


class DiskUnwritable(Exception):
    """The disk is full, over its quota or read-only. The message is the system's for that."""


class WeightsMismatch(Exception):
    """The stored weights have other names or shapes than the model's."""


class UnknownModelType(Exception):
    """transformers has no class for a model. The message is the model's type."""


class NeedsRemoteCode(Exception):
    """The model brings code of its own, which has not been trusted."""


def with_type(error: BaseException) -> BaseException:
    """Return an exception of one of the types above if `error` reports such a failure, and otherwise `error`."""
    if isinstance(error, OSError) and error.errno in _UNWRITABLE_ERRNOS:
        return DiskUnwritable(os.strerror(error.errno))
    text = str(error)
    unwritable = _UNWRITABLE_TEXT.search(text)  # the hub's Xet client and safetensors give no errno
    if unwritable:
        return DiskUnwritable(unwritable[0])
    if isinstance(error, RuntimeError) and _MISMATCH_TEXT.search(text):
        return WeightsMismatch()
    unknown_type = _UNKNOWN_TYPE_TEXT.search(text)
    if unknown_type:
        return UnknownModelType(unknown_type[1])
    if type(error) is ValueError and "trust_remote_code" in text:
        return NeedsRemoteCode()
    return error
