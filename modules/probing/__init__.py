"""Linear probes on every layer: reading states, fitting, scoring and controls."""

from modules.probing.probes import Fitter, Probes, fit_probes
from modules.probing.states import choose_layers, read_states
from modules.probing.survey import Survey, guess_without_states, survey_layers

__all__ = [
    "Fitter",
    "Probes",
    "Survey",
    "choose_layers",
    "fit_probes",
    "guess_without_states",
    "read_states",
    "survey_layers",
]
