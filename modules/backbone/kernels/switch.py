"""The one switch for all fast paths, with which a user can rule them out as the cause of a wrong result."""

import os

from datamodules import InputError

SWITCH_VARIABLE = "GLASSFIT_FAST_PATHS"
_ON = ("", "1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no")


def fast_paths_enabled() -> bool:
    """Return whether fast paths may be used. Set the variable before a model is loaded, and leave it so.

    With GLASSFIT_FAST_PATHS=0 a model holds only PEFT's and transformers' own classes, attention is transformers' own,
    and log-probabilities come from the model's own logits, in one piece. That takes more time and more memory.

    It is an environment variable so that it reaches every model, rank and stage of a run, and enters no stored
    configuration: a run can be resumed either way.
    """
    value = os.environ.get(SWITCH_VARIABLE, "")
    if value.lower() not in (*_ON, *_OFF):
        raise InputError(f"{SWITCH_VARIABLE} must be 0 or 1, not {value!r}.")
    return value.lower() in _ON
