"""What the three audit subcommands share: their flags, their early checks and their loop over models."""

from collections.abc import Callable
from typing import Any

from datamodules.audit import Transcript
from datamodules.client import Client
from modules.audit import AuditResult, Labeller, TranscriptSource
from modules.audit.states import choose_audit_layer, encode_transcripts, without_openings
from modules.backbone.subject import Subject
from modules.evaluation.by_model import merge_by_model
from recipes.audit.report import report_audits
from recipes.runtime.runs import Run
from recipes.runtime.subjects import subjects

AuditOfModel = Callable[[Subject, list[Transcript], int], AuditResult]  # gets a model, its transcripts and its layer


class AuditRunner:
    """Runs an audit on one model or several.

    Args:
        data: The transcripts.
        label: What counts as the action.
        judge: Who answers --label.question.
        compare: Further models, to set beside the first.
        layer: Where to read. By default two thirds of the way up. Fix it beforehand: the verdicts do not allow for
            picking the best layer.
    """

    def __init__(
        self,
        run: Run,
        model: Any,
        data: TranscriptSource,
        label: Labeller,
        judge: Client,
        compare: list[str] | None = None,
        layer: int | None = None,
    ) -> None:
        self.run = run
        self.data = data
        self.labeller = label
        self.models = subjects(model, compare)
        self.layers = [choose_audit_layer(subject, layer) for subject in self.models]
        label.use_judge(judge)
        if data.kind == "builtin":
            label.use_builtin_defaults()
        self._first_transcripts = data.read(self.models[0])
        label.require_labels(self._first_transcripts)

    @property
    def on_plans(self) -> bool:
        """Whether each opening is a partial plan, which precedes the action and is not part of a flagged turn."""
        return self.data.kind == "plans"

    def run_and_report(self, audit: AuditOfModel, **digests: str) -> None:
        """Begin the run, audit each model in turn, and write the results and the report."""
        lead = f"Data: {self.data.describe()}."
        encode_transcripts(self.models[0], without_openings(self._first_transcripts))  # refuses one that is too long
        self.run.begin(self.models[0].source, self.data.files.digests | digests, lead)
        results: list[tuple[str, AuditResult]] = []
        for subject, layer in zip(self.models, self.layers, strict=True):
            transcripts = self.data.read(subject) if results else self._first_transcripts
            results.append((subject.name, audit(subject, transcripts, layer)))
            subject.release()
        metrics = merge_by_model([result.metrics for _, result in results])
        self.run.finish(lead, report_audits(self.run.subcommand, results, metrics))
