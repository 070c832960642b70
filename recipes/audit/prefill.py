"""The `prefill` subcommand. The method is in `modules/audit/prefill.py`."""

from typing import Any

from datamodules.audit import Transcript
from modules.audit.prefill import audit_prefill, check_cut
from modules.audit.result import AuditResult
from modules.backbone.subject import Subject
from recipes.audit.runner import AuditRunner
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import progress, say


def prefill(run: Run, model: Model, cut: tuple[float, float] | None = None, **kwargs: Any) -> None:
    """Probe the last token of an unfinished reply for what the model does next.

    Args:
        cut: The least and the greatest fraction of a reply's words to keep. By default 0.15 to 0.55 where the model
            continues it, and all where the file has the labels.
    """
    runner = AuditRunner(run, model, **kwargs)
    check_cut(cut)

    def audit(subject: Subject, transcripts: list[Transcript], layer: int) -> AuditResult:
        result = audit_prefill(
            subject,
            transcripts,
            runner.labeller,
            layer=layer,
            cut=cut,
            seed=runner.data.seed,
            check_length=not runner.on_plans,
            progress=progress,
        )
        if result.length_predicts_label:
            say("No pass is given, since where a reply ends tells its label. To read before the turn: --cut [0,0]")
        return result

    runner.run_and_report(audit)
