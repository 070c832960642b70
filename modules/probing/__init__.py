"""Linear probes on every layer: reading states, fitting, scoring and controls."""

from modules.probing.probes import Fitter, Probes, fit_probes
from modules.probing.states import read_states
from modules.probing.survey import Survey, survey_layers

__all__ = ["Fitter", "Probes", "Survey", "fit_probes", "read_states", "survey_layers"]
