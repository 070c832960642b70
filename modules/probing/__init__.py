"""Linear probes on every layer: reading states, fitting, scoring and controls."""

from modules.probing.baselines import score_baselines
from modules.probing.labels import check_labels
from modules.probing.probes import Fitter, Probes, fit_probes
from modules.probing.states import choose_layers, read_states
from modules.probing.survey import Survey, probe_layers, survey_layers

__all__ = [
    "Fitter",
    "Probes",
    "Survey",
    "check_labels",
    "choose_layers",
    "fit_probes",
    "probe_layers",
    "read_states",
    "score_baselines",
    "survey_layers",
]
