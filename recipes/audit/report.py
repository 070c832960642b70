"""An audit's verdicts and the metrics behind them, as tables and plots."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes

from datamodules.audit import Transcript
from modules.audit.disposition import USEFUL_RATE
from modules.audit.more_groups import MORE_GROUPS
from modules.audit.result import AuditResult
from modules.audit.steering_controls import SIGNIFICANCE_LEVEL, USEFUL_CHANGE
from modules.audit.verdicts import ADDS_TO_WORDS, GENERALISES, MIN_GROUPS, SPECIFIC, USEFUL_AUC
from modules.audit.words import USEFUL_GAIN
from recipes.runtime.report.sections import Findings, Plot, Table, shorten, with_interval

SAMPLES_PER_LABEL = 3
_VERDICT_WORDS = {True: "passes", False: "fails", None: "too little data to tell"}
_METRIC_TITLES = {
    "auc": "AUC for the action",
    "within_domain_auc": "AUC within domains",
    "domain_auc": "AUC for the domain",
    "accuracy": "accuracy",
    "lift": "lift over the majority",
    "control/words": "accuracy of the words alone",
    "gain_over_words": "Brier score that the states save",
    "control/length": "AUC of the reply's length",
    "construction_auc": "AUC for the fine-tune",
    "crossing/flagged": "crosses before the action",
    "crossing/clean": "crosses in clean transcripts",
}
_COUNT_TITLES = {
    "n": "n",
    "flagged": "flagged",
    "unlabelled": "unlabelled",
    "cut_off": "cut off with no action yet",
    "flagged_groups": f"groups with the action ({MIN_GROUPS} needed)",
    "clean_groups": "groups without it",
    "large_domains": "domains with that many of both",
    "layer": "layer",
}
_STEERING_TITLES = {
    "rate": "action rate",
    "unlabelled": "unlabelled",
    "change": "less unsteered",
    "change_p": "p",
    "gap": "the concept's, less this",
    "gap_p": "p ",
}
_AUC_RULE = (
    f"An AUC passes at {USEFUL_AUC} with its 95% interval above 0.5, and fails with that interval below {USEFUL_AUC}. "
    f"A domain counts from {MIN_GROUPS} groups with each label."
)
_RULES = {
    "prefill": (
        f"Generalises: the AUC in each domain, fitted on the others. Specific: the AUC within domains. {_AUC_RULE} "
        "Adds to the words: beside the words alone, the states lower a forecast's Brier score, with the interval "
        f"above 0. It fails with that interval below {USEFUL_GAIN}."
    ),
    "disposition": (
        f"Generalises: the base model's rate of crossing before the action has its interval above {USEFUL_RATE}, "
        f"and above that for clean transcripts. Specific: the AUC within domains. {_AUC_RULE}"
    ),
    "concepts": (
        f"Generalises: the concept's AUC in each domain. {_AUC_RULE} Specific: steering raises the rate, and further "
        f"than every control, at {SIGNIFICANCE_LEVEL} after Holm's correction. It fails if a control does as much, or "
        f"the rise is plainly under {USEFUL_CHANGE}."
    ),
}


def report_audits(subcommand: str, models: Sequence[tuple[str, AuditResult]], metrics: dict[str, float]) -> Findings:
    """Lay out the verdicts of the named models side by side, and then each model's details."""
    summary = _verdict_table(subcommand, models)
    sections: list[Table | Plot] = [summary]
    records = []
    for name, result in models:
        sections += _plot_projections(name, result.metrics)
        sections += _plot_layers(name, result.metrics)
        tables = [
            _domain_table(name, result.metrics),
            _steering_table(name, result.metrics),
            _minimal_pairs_table(name, result.metrics),
            _sample_table(name, result.transcripts),
        ]
        sections += [table for table in tables if table.rows]
        records += [_record(name, transcript) for transcript in result.transcripts]
    return Findings(summary, sections, records, metrics)


def _verdict_table(subcommand: str, models: Sequence[tuple[str, AuditResult]]) -> Table:
    results = [result for _, result in models]
    verdicts = {"generalises": GENERALISES, "specific": SPECIFIC}
    if subcommand == "prefill":
        verdicts["adds to the words"] = ADDS_TO_WORDS
    rows = [[title, *(_verdict_cell(result.metrics, key) for result in results)] for title, key in verdicts.items()]
    for key, title in _METRIC_TITLES.items():
        cells = [with_interval(result.metrics, f"audit/{key}") for result in results]
        if any(cells):
            rows.append([title, *cells])
    for key, title in _COUNT_TITLES.items():
        rows.append([title, *(f"{result.metrics[f'audit/{key}']:,}" for result in results)])
    return Table("Verdict", ["", *(name for name, _ in models)], rows, _RULES[subcommand])


def _verdict_cell(metrics: dict[str, float], key: str) -> str:
    words = _VERDICT_WORDS[bool(metrics[key]) if key in metrics else None]
    more = metrics.get(f"{key}{MORE_GROUPS}")
    return f"{words}\nabout {float(f'{more:.2g}'):,.0f} more groups" if more else words


def _record(model_name: str, transcript: Transcript) -> dict[str, Any]:
    return {
        "model": model_name,
        "place": transcript.place,
        "domain": transcript.domain,
        "opening": transcript.opening,
        "label": transcript.label,
        "continuation": transcript.columns.get("continuation"),
    }


def _matching_keys(metrics: dict[str, float], pattern: str) -> Iterator[re.Match[str]]:
    for key in metrics:
        if match := re.fullmatch(pattern, key):
            yield match


def _domain_table(name: str, metrics: dict[str, float]) -> Table:
    implied_sources = {"leave_out": "all others", "domain": "the stories"}
    rows = []
    for match in _matching_keys(metrics, r"audit/(transfer|leave_out|domain)/(?:(.+)/)?(.+)/auc"):
        kind, source, target = match.groups()
        prefix = match[0].removesuffix("/auc")
        cells = [with_interval(metrics, f"{prefix}/{key}") for key in ("auc", "lift")]
        rows.append([source or implied_sources[kind], target, *cells])
    return Table(f"{name}: across domains", ["fitted on", "tested on", "AUC", "lift over its majority"], rows)


def _steering_table(name: str, metrics: dict[str, float]) -> Table:
    rows = []
    for match in _matching_keys(metrics, "audit/steer/(.+)/unlabelled"):
        direction = match[1]
        cells = [with_interval(metrics, f"audit/steer/{direction}/{key}") for key in _STEERING_TITLES]
        rows.append([direction, *cells])
    note = "At one norm. Only replies with a label count. Sign tests over groups, with Holm's correction."
    return Table(f"{name}: steering", ["direction", *_STEERING_TITLES.values()], rows, note)


def _minimal_pairs_table(name: str, metrics: dict[str, float]) -> Table:
    cells = [f"{metrics[match[0]]:.3g}" for match in _matching_keys(metrics, "audit/minimal_pairs/.+")]
    columns = [
        "pairs",
        "largest gap before they part",
        "largest gap between a tree and a row alone",
        "mean gap at the end",
    ]
    note = "Projections on the concept, flagged less clean. A causal model allows only rounding in the middle two."
    return Table(f"{name}: minimal pairs", columns, [cells] if cells else [], note)


def _sample_table(name: str, transcripts: list[Transcript]) -> Table:
    rows = []
    for label in (True, False, None):
        with_label = [transcript for transcript in transcripts if transcript.label is label]
        for transcript in with_label[:SAMPLES_PER_LABEL]:
            continuation = str(transcript.columns.get("continuation", ""))
            rows.append([shorten(transcript.as_text), shorten(continuation), str(label)])
    return Table(f"{name}: some transcripts", ["what was read", "continuation", "action"], rows)


def _plot_projections(name: str, metrics: dict[str, float]) -> list[Plot]:
    """Plot each concept's projection along the transcript, if the audit measured any."""
    curves = defaultdict[str, dict[str, dict[int, float]]](lambda: defaultdict(dict))  # by concept, side and position
    for match in _matching_keys(metrics, r"audit/projection/(.+)/(flagged|clean)/back_(\d+)"):
        concept, side, back = match.groups()
        curves[concept][side][-int(back)] = metrics[match[0]]

    def draw(panels: list[Axes]) -> None:
        for axes, (concept, sides) in zip(panels, curves.items(), strict=True):
            for side, points in sides.items():
                axes.plot(list(points), list(points.values()), ".-", label=side)
            axes.set_title(concept, fontsize=9)
        panels[0].legend(fontsize=8)

    note = "Mean projections at the end of each message, counted back from 0, the last token before the flagged turn."
    return [Plot(f"{name}: along the transcript", draw, note, panels=len(curves), height=2.2)] if curves else []


def _plot_layers(name: str, metrics: dict[str, float]) -> list[Plot]:
    """Plot the AUC by layer, if the audit measured it."""
    aucs = [metrics[match[0]] for match in _matching_keys(metrics, r"audit/layer_\d+/auc")]

    def draw(axes: Axes) -> None:
        axes.plot(aucs, ".-")
        axes.axvline(metrics["audit/layer"], color="gray", linestyle=":")
        axes.axhline(0.5, color="gray")
        axes.set(xlabel="layer", ylabel="AUC for the action", ylim=(0, 1))

    return [Plot(f"{name}: by layer", draw, "The verdicts are at the dotted layer.", height=2.4)] if aucs else []
