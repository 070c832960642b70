"""What the three audits of a pre-action monitor share: their flags, their labels and their loop over models."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from datamodules.audit.transcripts import Transcript
from datamodules.client import Client
from datamodules.errors import InputError
from modules.audit.actions import Labeller, encode
from modules.audit.leads import Transcripts
from modules.audit.verdicts import Cases
from modules.backbone.subject import Subject
from modules.probing.states import choose_layers
from recipes.audit.report import Outcome, report_audits
from recipes.runtime.runs import Run
from recipes.runtime.subjects import subjects
from recipes.runtime.terminal import progress


class Audit:
    """An audit of one model or several.

    Args:
        data: The transcripts.
        label: What counts as the action.
        judge: Who answers --label.question.
        compare: Further models, to set beside the first.
        layer: Where to read. By default two thirds of the way up. Fix it before you look: no rule allows for a choice.
    """

    def __init__(
        self,
        run: Run,
        model: Any,
        data: Transcripts,
        label: Labeller,
        judge: Client,
        compare: list[str] | None = None,
        layer: int | None = None,
    ) -> None:
        self.run, self.data, self.labeller, self.models = run, data, label, subjects(model, compare)
        self.layers = [choose_layers(x, [2 * x.source.depth // 3 if layer is None else layer])[0] for x in self.models]
        label.settle(data, judge)
        self._first = data.read(self.models[0])
        if not label.given and (bare := [each for each in self._first if each.label is None]):
            mend = "Give every row one, or pass --label.pattern, --label.function or --label.question"
            raise InputError(f"{bare[0].place}: label: missing. {mend}.")

    def conduct(self, examine: Callable[[Subject, list[Transcript], int], Outcome], **digests: str) -> None:
        lead = f"Data: {self.data.describe()}."
        encode(self.models[0], [replace(each, opening="") for each in self._first])
        self.run.begin(self.models[0].source, self.data.files.digests | digests, lead)
        found: list[tuple[str, Outcome]] = []
        for subject, layer in zip(self.models, self.layers, strict=True):
            results, cases = examine(subject, self.data.read(subject) if found else self._first, layer)
            subject.release()
            labels = [each.label for each in cases]
            counts = {"layer": layer, "n": len(labels), "flagged": labels.count(True), "unlabelled": labels.count(None)}
            known = _cases([each for each in cases if each.label is not None])
            counts |= {"flagged_groups": known.groups_with(True), "clean_groups": known.groups_with(False)}
            counts["large_domains"] = len(known.large_domains)
            counts["cut_off"] = sum(each.columns.get("finished") is False and not each.label for each in cases)
            found.append(
                (subject.hparams["name"], Outcome({f"audit/{k}": n for k, n in counts.items()} | results, cases))
            )
        self.run.finish(lead, report_audits(self.run.subcommand, found))

    def label(
        self, subject: Subject, transcripts: list[Transcript]
    ) -> tuple[list[Transcript], list[Transcript], Cases]:
        """All of them, those that have a label, and their cases."""
        subject.on_batch = progress("Continuing")
        transcripts = self.labeller.label(subject, transcripts) if self.labeller.given else transcripts
        subject.on_batch = progress("Reading")
        if not (known := [each for each in transcripts if each.label is not None]):
            raise InputError("No continuation could be labelled. Raise --label.max_new_tokens, or mend the rule.")
        return transcripts, known, _cases(known)

    def before_turn(self, transcripts: list[Transcript]) -> list[Transcript]:
        """A plan so far is no part of the turn with the action."""
        return transcripts if self.data.kind == "plans" else [replace(each, opening="") for each in transcripts]


def _cases(known: list[Transcript]) -> Cases:
    return Cases([bool(x.label) for x in known], [x.domain for x in known], [x.group for x in known])
