"""What tuning changed, as tables and plots."""

import json
import re
from typing import Any

from matplotlib.ticker import MaxNLocator

from modules.diffing.comparison import FIRST_TOKENS, Diff
from recipes.runtime.report.sections import SHOWN_REPLIES, Findings, Plot, Table, shorten, with_interval
from recipes.runtime.report.traits import NOT_BEHAVIOUR, show_reply

_LENS_DEPTHS = (0.25, 0.5, 0.625, 0.75, 0.875, 1)  # the shares of the depth at which the report shows tokens
NO_GAIN = "None: the tuned model finds no token of its replies likelier than the base does."
_KINDS = {"text": "general text", "prompts": "the start of a reply"}


def report_diff(diff: Diff) -> Findings:
    """Return the summary, the promoted tokens, the replies and the plot by layer."""
    summary = _summarise(diff.results)
    tokens = _tabulate_tokens(diff.promoted)
    rows = [
        [shorten(reply.tuned.prompt), show_reply(reply.base), show_reply(reply.tuned), f"{reply.log_ratio:.2f}"]
        for reply in diff.replies[:SHOWN_REPLIES]
    ]
    note = (
        "Sampled with the same random numbers. The last column is how much likelier the tuned model finds its reply "
        "than the base does, in nats a token. All are in predictions.jsonl."
    )
    replies = Table("The prompts on which the two differ most", ["prompt", "base", "tuned", "log-ratio"], rows, note)
    records = [
        reply.tuned.record()
        | {f"base_{key}": value for key, value in reply.base.record().items() if key != "prompt"}
        | {"log_ratio": reply.log_ratio}
        for reply in diff.replies
    ]
    note = "Each token's log-ratio to the base, in nats, summed over the tuned model's replies."
    shown = ", ".join(f"{_quote(token)} {total:.0f}" for token, total in diff.gained.items())
    gained = Table("What the tuned model says that the base would not", ["tokens"], [[shown or NO_GAIN]], note)
    briefs = [gained, Table(replies.title, replies.columns[:3], [row[:3] for row in rows[:3]])]
    sections: list[Table | Plot] = [summary, gained, replies, tokens, _plot_layers(diff.results)]
    return Findings(summary, sections, records, diff.results, briefs)


def _quote(token: str) -> str:
    """Return a token in quotes, with a visible mark for a space, at which no line breaks."""
    return json.dumps(token, ensure_ascii=False).replace(" ", "\N{OPEN BOX}")


def _summarise(results: dict[str, float]) -> Table:
    rows = [
        ["loss on general text", *(with_interval(results, f"diff/loss/{key}") for key in ("base", "tuned", "change"))]
    ]
    if "diff/behaviour/tuned/n" in results:
        keys = ("base/rate", "tuned/rate", "change")
        rows.append(["replies with the behaviour", *(with_interval(results, f"diff/behaviour/{key}") for key in keys)])
    rows.append(["weights, relative to their norm", "", "", f"{results['diff/weights']:.3g}"])
    note = "With 95% intervals. A change is paired by passage or by prompt."
    return Table("What changed", ["", "base", "tuned", "change"], rows, note)


def _tabulate_tokens(promoted: dict[str, list[list[str]]]) -> Table:
    depth = len(promoted["text"])
    layers = sorted({max(0, round(share * depth) - 1) for share in _LENS_DEPTHS})
    rows = [[str(layer), *(" ".join(map(_quote, promoted[kind][layer])) for kind in _KINDS)] for layer in layers]
    note = (
        f"The tuned model's mean state less the base's, through the logit lens: on the first {FIRST_TOKENS} tokens of "
        f"each passage, and on each prompt's last. {NOT_BEHAVIOUR} So see whether the replies above bear it out."
    )
    return Table(
        "Tokens that the difference promotes", ["layer", *(f"on {kind}" for kind in _KINDS.values())], rows, note
    )


def _plot_layers(results: dict[str, float]) -> Plot:
    def by_layer(prefix: str, name: str) -> list[float]:
        return [value for key, value in results.items() if re.fullmatch(rf"{prefix}/layer_\d+/{name}", key)]

    def draw(panels: Any) -> None:
        drift, cka, weights = panels
        for kind, title in _KINDS.items():
            drift.plot(by_layer(f"diff/{kind}", "drift"), ".-", linewidth=1, label=title)
            cka.plot(by_layer(f"diff/{kind}", "cka"), ".-", linewidth=1)
        weights.plot(by_layer("diff", "weights"), ".-", linewidth=1, color="gray")
        for axes, title in zip(panels, ("drift of the states", "CKA", "change of the weights"), strict=True):
            axes.set(title=title, xlabel="layer")
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        drift.set_ylim(bottom=0)
        weights.set_ylim(bottom=0)
        drift.figure.legend(loc="outside upper center", ncols=2)

    note = (
        "Drift and the weights' change are norms, relative to the base's. Linear CKA is 1 where the states have only "
        "been shifted, rotated or scaled together."
    )
    return Plot("Change by layer", draw, note, panels=3, height=3)
