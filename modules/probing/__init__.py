"""Linear probes on every layer: reading states, fitting, scoring and controls."""

from modules.probing.probes import Method, Probes, fit_probes
from modules.probing.states import read_states
from modules.probing.survey import Survey, survey_layers

__all__ = ["Method", "Probes", "Survey", "fit_probes", "read_states", "survey_layers"]
