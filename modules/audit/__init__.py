"""Does a probe predict an action, or only recognise the situation? The tests, and the rules for a verdict."""

from modules.audit.actions import Labeller
from modules.audit.concepts import compare_steering, concept_vectors
from modules.audit.disposition import audit_disposition
from modules.audit.leads import Transcripts
from modules.audit.prefill import audit_prefill
from modules.audit.verdicts import Cases, Verdict

__all__ = [
    "Cases",
    "Labeller",
    "Transcripts",
    "Verdict",
    "audit_disposition",
    "audit_prefill",
    "compare_steering",
    "concept_vectors",
]
