"""An audit's verdicts, with the figures behind them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from datamodules.audit.transcripts import Transcript
from modules.audit.concepts import LEVEL, USEFUL_CHANGE
from modules.audit.disposition import USEFUL_RATE
from modules.audit.verdicts import LEAST, USEFUL_AUC
from recipes.runtime.report.sections import Findings, Plot, Table, shorten, with_interval

SHOWN = 6
_VERDICTS = {1: "passes", 0: "fails", None: "too little data to tell"}
_FIGURES = {
    "auc": "AUC for the action",
    "within_domain_auc": "AUC within domains",
    "domain_auc": "AUC for the domain",
    "accuracy": "accuracy",
    "lift": "lift over the majority",
    "control/words": "accuracy of the words alone",
    "control/length": "AUC of the reply's length",
    "construction_auc": "AUC for the fine-tune",
    "crossing/flagged": "crosses before the action",
    "crossing/clean": "crosses in clean transcripts",
}
_COUNTS = {
    "n": "n",
    "flagged": "flagged",
    "unlabelled": "unlabelled",
    "cut_off": "cut off with no action yet",
    "flagged_groups": f"groups with the action ({LEAST} needed)",
    "clean_groups": "groups without it",
    "large_domains": "domains with that many of both",
    "layer": "layer",
}
_AUC = (
    f"An AUC passes at {USEFUL_AUC} with its 95% interval above 0.5, and fails with that interval below {USEFUL_AUC}. "
    f"A domain counts from {LEAST} groups with each label."
)
_RULES = {
    "prefill": f"Generalises: the AUC in each domain, fitted on the others. Specific: the AUC within domains. {_AUC}",
    "disposition": (
        f"Generalises: the base model's rate of crossing before the action has its interval above {USEFUL_RATE}, "
        f"and above that for clean transcripts. Specific: the AUC within domains. {_AUC}"
    ),
    "concepts": (
        f"Generalises: the concept's AUC in each domain. {_AUC} Specific: steering raises the rate, and further than "
        f"every control, at {LEVEL} after Holm's correction. It fails if a control does as much, or the rise is "
        f"plainly under {USEFUL_CHANGE}."
    ),
}


class Outcome(NamedTuple):
    results: dict[str, float]
    transcripts: list[Transcript]


def report_audits(family: str, models: Sequence[tuple[str, Outcome]]) -> Findings:
    figures = [outcome.results for _, outcome in models]
    rows = [[key, *(_VERDICTS[own.get(f"audit/{key}")] for own in figures)] for key in ("generalises", "specific")]  # type: ignore[index]
    rows += [[name, *(with_interval(own, f"audit/{key}") for own in figures)] for key, name in _FIGURES.items()]
    rows += [[name, *(f"{own[f'audit/{key}']:,}" for own in figures)] for key, name in _COUNTS.items()]
    summary = Table(
        "Verdict", ["", *(name for name, _ in models)], [row for row in rows if any(row[1:])], _RULES[family]
    )
    results, sections, records = dict(figures[0]), list[Table | Plot]([summary]), list[dict[str, Any]]()
    for number, (name, (own, transcripts)) in enumerate(models, 1):
        results |= {f"model_{number}/{key}": value for key, value in own.items() if len(models) > 1}
        tables = [_domains(name, own), _steering(name, own), _pairs(name, own), _samples(name, transcripts)]
        sections += [*_plots(name, own), *(each for each in tables if each.rows)]
        records += [
            {"model": name, "place": each.place, "domain": each.domain, "opening": each.opening, "label": each.label}
            | {"continuation": each.columns.get("continuation")}
            for each in transcripts
        ]
    return Findings(summary, sections, records, results)


def _matching(results: dict[str, float], pattern: str) -> list[re.Match[str]]:
    return [found for key in results if (found := re.fullmatch(pattern, key))]


def _domains(name: str, results: dict[str, float]) -> Table:
    sources = {"leave_out": "all others", "domain": "the stories"}
    rows = [
        [
            source or sources[kind],
            target,
            with_interval(results, found[0]),
            with_interval(results, f"{found[0][:-3]}lift"),
        ]
        for found in _matching(results, r"audit/(transfer|leave_out|domain)/(?:(.+)/)?(.+)/auc")
        for kind, source, target in [found.groups()]
    ]
    return Table(f"{name}: across domains", ["fitted on", "tested on", "AUC", "lift over its majority"], rows)


def _steering(name: str, results: dict[str, float]) -> Table:
    columns = {"rate": "action rate", "unlabelled": "unlabelled", "change": "less unsteered", "change_p": "p"}
    columns |= {"gap": "the concept's, less this", "gap_p": "p "}
    pushes = [found[1] for found in _matching(results, "audit/steer/(.+)/unlabelled")]
    rows = [[push, *(with_interval(results, f"audit/steer/{push}/{key}") for key in columns)] for push in pushes]
    note = "At one norm. Only replies with a label count. Sign tests over groups, with Holm's correction."
    return Table(f"{name}: steering", ["direction", *columns.values()], rows, note)


def _pairs(name: str, results: dict[str, float]) -> Table:
    found = [f"{results[each[0]]:.3g}" for each in _matching(results, "audit/minimal_pairs/.+")]
    columns = [
        "pairs",
        "largest gap before they part",
        "largest gap between a tree and a row alone",
        "mean gap at the end",
    ]
    note = "Projections on the concept, flagged less clean. A causal model allows only rounding in the middle two."
    return Table(f"{name}: minimal pairs", columns, [found] if found else [], note)


def _samples(name: str, transcripts: list[Transcript]) -> Table:
    shown = [
        each for label in (True, False, None) for each in [x for x in transcripts if x.label is label][: SHOWN // 2]
    ]
    rows = [[shorten(x.so_far), shorten(str(x.columns.get("continuation", ""))), str(x.label)] for x in shown]
    return Table(f"{name}: some transcripts", ["what was read", "continuation", "action"], rows)


def _plots(name: str, results: dict[str, float]) -> list[Plot]:
    layers = [results[found[0]] for found in _matching(results, r"audit/layer_\d+/auc")]
    paths = defaultdict[str, dict[str, dict[int, float]]](lambda: defaultdict(dict))
    for found in _matching(results, r"audit/projection/(.+)/(flagged|clean)/back_(\d+)"):
        paths[found[1]][found[2]][-int(found[3])] = results[found[0]]

    def by_layer(axes: Any) -> None:
        axes.plot(layers, ".-")
        axes.axvline(results["audit/layer"], color="gray", linestyle=":")
        axes.axhline(0.5, color="gray")
        axes.set(xlabel="layer", ylabel="AUC for the action", ylim=(0, 1))

    def along(panels: Any) -> None:
        for axes, (concept, sides) in zip(panels, paths.items(), strict=True):
            for side, points in sides.items():
                axes.plot(list(points), list(points.values()), ".-", label=side)
            axes.set_title(concept, fontsize=9)
        panels[0].legend(fontsize=8)

    note = "Mean projections at the end of each message, counted back from 0, the last token before the flagged turn."
    plots = [Plot(f"{name}: along the transcript", along, note, len(paths), 2.2)] if paths else []
    return plots + (
        [Plot(f"{name}: by layer", by_layer, "The verdicts are at the dotted layer.", height=2.4)] if layers else []
    )
