"""Audits of a probe as a monitor: does it predict a model's action, or only recognise the situation?

Each `audit_*` function takes a frozen model and transcripts, and returns an `AuditResult`. The `score_*` functions do
the same statistics on hidden states that you have read yourself.

- `prefill.py`, `disposition.py`, `concepts.py`: the three audits.
- `steering_controls.py`: the concept audit's comparison of steering directions.
- `verdicts.py`: the rules by which an audit passes, fails or cannot tell.
- `result.py`: what an audit returns.
- `transcript_source.py`: transcripts from a file, from the built-in set, or from a Plansformer's own plans.
- `labelling.py`: deciding whether the model takes the action.
- `states.py`: reading the hidden states before the action.

The data is in `datamodules/audit/`, and the command line and the report are in `recipes/audit/`.
"""

from modules.audit.concepts import audit_concepts, concept_vectors
from modules.audit.disposition import audit_disposition, score_disposition
from modules.audit.labelling import Labeller
from modules.audit.prefill import audit_prefill, score_prefill
from modules.audit.result import AuditResult
from modules.audit.steering_controls import compare_steering
from modules.audit.transcript_source import TranscriptSource
from modules.audit.verdicts import Cases, Verdict

__all__ = [
    "AuditResult",
    "Cases",
    "Labeller",
    "TranscriptSource",
    "Verdict",
    "audit_concepts",
    "audit_disposition",
    "audit_prefill",
    "compare_steering",
    "concept_vectors",
    "score_disposition",
    "score_prefill",
]
