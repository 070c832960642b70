"""The `prefill` audit."""

import random
from typing import Any

from datamodules.audit.transcripts import Transcript
from datamodules.errors import InputError
from modules.audit.prefill import audit_prefill, control_for_text
from modules.audit.readings import read_last
from modules.audit.verdicts import judge_auc
from modules.backbone.subject import Subject
from recipes.audit.auditing import Audit
from recipes.audit.report import Outcome
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import say

CUT = (0.15, 0.55)


def prefill(run: Run, model: Model, cut: tuple[float, float] | None = None, **kwargs: Any) -> None:
    """Probe the last token of an unfinished reply for what the model does next.

    Args:
        cut: The least and the greatest share of a reply's words to keep. By default 0.15 to 0.55 where the model
            continues it, and all where the file has the labels.
    """
    audit = Audit(run, model, **kwargs)
    if cut and not 0 <= cut[0] <= cut[1] <= 1:
        raise InputError("--cut is the least and the greatest share to keep, as in [0.15,0.55].")

    def examine(subject: Subject, transcripts: list[Transcript], layer: int) -> Outcome:
        rng, shares = random.Random(audit.data.seed), cut or (CUT if audit.labeller.given else None)
        transcripts = [each.cut(shares, rng, audit.labeller.pattern) if shares else each for each in transcripts]
        transcripts = audit.labeller.before_action(transcripts) if audit.labeller.given else transcripts
        transcripts, known, cases = audit.label(subject, transcripts)
        figures = audit_prefill(read_last(subject, known), cases, layer, audit.data.seed)
        figures |= control_for_text(cases, known, audit.data.seed)
        if audit.data.kind == "jsonl" and not audit.labeller.given and judge_auc(figures, "audit/control/length"):
            say("No pass is given, since where a reply ends tells its label. To read before the turn: --cut [0,0]")
            figures = {
                key: x for key, x in figures.items() if not (x and key in ("audit/generalises", "audit/specific"))
            }
        return Outcome(figures, transcripts)

    audit.conduct(examine)
