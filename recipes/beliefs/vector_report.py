"""A new steering vector: how well it parts held-out pairs, and what adding it does."""

import re
from collections.abc import Mapping, Sequence

from modules.traits.elicitation import Elicited
from modules.traits.samples import Sample
from recipes.runtime.report.probes import tabulate_probes
from recipes.runtime.report.sections import Findings, Plot, Table, shorten, with_interval
from recipes.runtime.report.traits import show_reply

SHOWN = 6


def report_vector(
    results: dict[str, float], samples: Mapping[float, Sequence[Sample]], elicited: Sequence[Elicited]
) -> Findings:
    """Return the vector's tables. `samples` are the replies by strength, and `elicited` any pairs that were written."""
    shown = {
        "pairs written": "vector/written",
        "pairs used": "vector/n",
        "norm": "vector/norm",
        "a state's norm": "vector/state_norm",
    }
    rows = [[title, f"{results[key]:.5g}"] for title, key in shown.items() if key in results]
    if accuracy := with_interval(results, f"probes/wanted/layer_{results['vector/layer']}/accuracy"):
        rows.append(["held-out accuracy", accuracy.replace("\n", " ")])
    if verdict := _judge_steering(results):
        rows.append(["steers beyond random directions", verdict])
    summary = Table("The vector", ["", "value"], rows)
    checks = [_tabulate_steering(results, [alpha for alpha in samples if alpha])] if samples else []
    sections: list[Table | Plot] = [summary, *checks, *tabulate_probes(results, "probes", "The best layer")]
    if samples:
        sections.append(_tabulate_replies(samples))
    if elicited:
        rows = [list(map(shorten, (pair.prompt.prompt, pair.positive, pair.negative))) for pair in elicited[:SHOWN]]
        sections.append(Table("The first pairs", ["prompt", "asked for the trait", "not asked"], rows))
    records = [{"alpha": alpha, **sample.record()} for alpha, replies in samples.items() for sample in replies]
    return Findings(summary, sections, records or None, results, checks)


def _judge_steering(results: dict[str, float]) -> str:
    """Return at which strengths the swing or the rate clearly leads the random directions', if any was measured."""
    leads = {key: low for key, low in results.items() if re.fullmatch(r"steering/alpha_.*/minus_random_low", key)}
    strengths = dict.fromkeys(key.split("/")[1].removeprefix("alpha_") for key, low in leads.items() if low > 0)
    if strengths:
        return f"at strength {', '.join(strengths)}"
    return "not clearly. Try higher --steering.alphas, or another --layer" if leads else ""


def _tabulate_steering(results: dict[str, float], alphas: Sequence[float]) -> Table:
    keys = {"swing": "swing", "swing/minus_random": "less the best random"}
    rows = []
    if "steering/none/n" in results:
        keys |= {"rate": "replies that show it", "control/random/rate": "best random"}
        rows.append(["0", "", "", with_interval(results, "steering/none/rate"), ""])
    for alpha in alphas:
        rows.append([f"{alpha:g}", *(with_interval(results, f"steering/alpha_{alpha:g}/{key}") for key in keys)])
    note = (
        "The swing is how much likelier the wanted reply of a held-out pair becomes than the other, in nats a token, "
        "under a vector from the other pairs. Random directions have its length. With --label.*, replies are sampled "
        "on built-in prompts and labelled. The intervals are 95%."
    )
    return Table("Steering", ["strength", *keys.values()], rows, note)


def _tabulate_replies(samples: Mapping[float, Sequence[Sample]]) -> Table:
    by_prompt = list(zip(*samples.values(), strict=True))[:SHOWN]
    rows = [[replies[0].prompt, *map(show_reply, replies)] for replies in by_prompt]
    return Table("Steered replies", ["prompt", *(f"strength {alpha:g}" for alpha in samples)], rows)
