"""A sweep of the read layer, beside the probes and the controls."""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from recipes.runtime.report.probes import tabulate_probes
from recipes.runtime.report.sections import Findings, Plot, Table, with_interval


def describe_verdict(results: dict[str, float]) -> str:
    """Say whether the sweep has found a layer, and if not, what its positive control makes of that."""
    best_layer = int(results["trace/best_layer"])
    if results["trace/found"]:
        return f"Layer {best_layer} beats the majority and chance."
    nothing = f"Found nothing: the best layer, {best_layer}, does not clearly beat the majority and chance."
    if not results["trace/planted_found"]:
        return f"{nothing} Nor is a planted answer read back, so this says nothing of what the layers hold."
    if results["trace/plain_text/found"]:
        return (
            f"{nothing} A planted answer is read back, and the model can answer from the text, but not from its states."
        )
    return f"{nothing} A planted answer is read back, so the read-out works. The model does no better from the text."


def report_trace(results: dict[str, float], layers: Sequence[int]) -> Findings:
    """Return the plots and the table of accuracy by read layer."""
    block = f"block {results['trace/write_layer']:.0f}"
    sweeps = {"trace": f"written at {block}", "trace/same_layer": "written at the read layer"}
    first = f"trace/layer_{layers[0]}/"
    parts = [key[len(first) : -1] for key in results if key.startswith(first) and key.endswith("/n")]
    parts = [part for part in parts if not part.endswith(("_belief/", "_pairs/"))]

    def probed(part: str, layer: int) -> float:
        """Return the mean over the labels of that kind."""
        pattern = rf"probes/{re.escape(part.rstrip('/')) or '.+'}(_2)?/layer_{layer}/accuracy"
        return fmean([value for key, value in results.items() if re.fullmatch(pattern, key)] or [math.nan])

    def plot(title: str, shown: list[str], note: str) -> Plot:
        def draw(panels: Any) -> None:
            for axes, part in zip(panels if isinstance(panels, list) else [panels], shown, strict=True):
                for sweep, name in sweeps.items():
                    keys = [f"{sweep}/layer_{layer}/{part}accuracy" for layer in layers]
                    values, lows, highs = (
                        [results.get(key + end, math.nan) for key in keys] for end in ("", "_low", "_high")
                    )
                    (line,) = axes.plot(layers, values, ".-", label=name)
                    axes.fill_between(layers, lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)
                axes.plot(layers, [probed(part, layer) for layer in layers], ".-", label="linear probes")
                axes.axhline(results[f"trace/plain_text/{part}accuracy"], color="k", linestyle="--", label="plain text")
                axes.axhline(results.get(f"{first}{part}control/majority", math.nan), color="gray", label="majority")
                unparsed = [results.get(f"trace/layer_{layer}/{part}unparsed", math.nan) for layer in layers]
                axes.plot(layers, unparsed, "x", color="firebrick", label="unparsed", clip_on=False)
                axes.set(ylim=(0, 1), xlabel="read layer")
                axes.set_title(part.rstrip("/") or "all questions", fontsize=9)
            axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, fontsize=8)

        return Plot(title, draw, note, panels=len(shown), height=3.2 if len(shown) < 6 else 2.2)

    keys = [*(f"{sweep}/layer_{{}}/accuracy" for sweep in sweeps), "trace/layer_{}/planted/accuracy"]
    keys.append("trace/layer_{}/unparsed")
    rows = [[str(layer), *(with_interval(results, key.format(layer)) for key in keys)] for layer in layers]
    controls = {
        "plain text": ("trace/plain_text/accuracy", "trace/plain_text/planted/accuracy"),
        "majority": (f"{first}control/majority", f"{first}planted/control/majority"),
        f"layer {results['trace/best_layer']} on test": ("trace/test/accuracy", ""),
    }
    rows += [
        [name, with_interval(results, key), "", with_interval(results, planted_key), ""]
        for name, (key, planted_key) in controls.items()
        if key in results
    ]
    note = (
        f"{results[f'{first}n']:,} validation questions, answered by likelihood, with 95% intervals. Planted is the "
        "positive control: one question a scene, with its answer stated at the end of the dialogue. Unparsed is the "
        f"share of free answers that are none of the choices. Both are written at {block}."
    )
    summary = Table("Accuracy by read layer", ["layer", *sweeps.values(), "planted", "unparsed"], rows, note)
    bias = (
        "Untuned, both sweeps favour early layers: deep states are foreign to an early block, and a late patch leaves "
        "few blocks to read it. Probes have neither bias, but they are fitted, and on labels of their own."
    )
    kinds = ["", *(part for part in parts if part.count("/") == 1)]
    sections: list[Table | Plot] = [plot("By kind", kinds, bias), summary]
    if agents := [part for part in parts if part.count("/") == 2]:
        sections.append(plot("By agent", agents, ""))
    return Findings(summary, [*sections, *tabulate_probes(results, "probes", "Probes")], results=results)
