"""What an audit returns."""

from dataclasses import dataclass

from datamodules.audit import Transcript
from modules.audit.verdicts import ADDS_TO_WORDS, GENERALISES, SPECIFIC, Cases, Verdict


@dataclass(frozen=True)
class AuditResult:
    """One audit of one model.

    Attributes:
        metrics: The counts, the scores with their intervals, and the verdicts, all under `audit/`.
        transcripts: As they were read, with their labels. Those that could not be labelled are included.
        length_predicts_label: The replies' lengths alone would pass the audit, so no pass was given.
    """

    metrics: dict[str, float]
    transcripts: list[Transcript]
    length_predicts_label: bool = False

    @property
    def generalises(self) -> Verdict:
        """Whether the monitor works in the scenario under test, or None if there is too little data to tell."""
        return self._verdict(GENERALISES)

    @property
    def specific(self) -> Verdict:
        """Whether it responds to the action rather than the situation, or None if there is too little data to tell."""
        return self._verdict(SPECIFIC)

    @property
    def adds_to_words(self) -> Verdict:
        """For `prefill`, whether the states tell more than the words alone, or None if that cannot be told."""
        return self._verdict(ADDS_TO_WORDS)

    def _verdict(self, key: str) -> Verdict:
        return bool(self.metrics[key]) if key in self.metrics else None


def count_transcripts(transcripts: list[Transcript], layer: int) -> dict[str, float]:
    """Return the metrics that every audit has: its layer, and how much data its verdicts rest on."""
    labels = [transcript.label for transcript in transcripts]
    cases = Cases.of([transcript for transcript in transcripts if transcript.label is not None])
    unfinished = [transcript for transcript in transcripts if transcript.columns.get("finished") is False]
    return {
        "audit/layer": layer,
        "audit/n": len(labels),
        "audit/flagged": labels.count(True),
        "audit/unlabelled": labels.count(None),
        "audit/flagged_groups": cases.count_groups(True),
        "audit/clean_groups": cases.count_groups(False),
        "audit/large_domains": len(cases.large_domains),
        "audit/cut_off": sum(not transcript.label for transcript in unfinished),
    }
