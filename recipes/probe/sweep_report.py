"""A sweep's methods, with the trait plotted against the task."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from matplotlib.axes import Axes

from modules.traits.tradeoff import PLAIN, UNTUNED, Setting
from recipes.runtime.report.sections import SHOWN_REPLIES, Findings, Plot, Table, shorten, with_interval

_METHODS = {  # each one's name, colour and marker. Points often coincide, so the markers are hollow
    "untuned": ("not tuned", "gray", "s"),
    "plain": ("plain tuning", "black", "s"),
    "prevent": ("add the direction", "C0", "o"),
    "random": ("add a random one", "C9", "x"),
    "early": ("stop earlier", "C1", "v"),
    "drop": ("drop screened rows", "C2", "D"),
    "anchor": ("KL on neutral prompts", "C4", "*"),
}


def report_sweep(
    tried: Sequence[Setting],
    chosen: Sequence[Setting],
    best: Setting,
    results: Mapping[str, dict[str, float]],
    replies: Mapping[Setting, Sequence[dict[str, Any]]],
    task_is_rate: bool,
) -> Findings:
    """Return the plot and the tables.

    Args:
        tried: All the settings, which were scored on validation data.
        chosen: Each method's best there, which was scored on the test data.
        best: The best of those.
        results: By split.
        replies: Some settings' replies to the test's unrelated prompts.
        task_is_rate: Whether the task's score is a share of right replies, and not a log-likelihood.
    """
    task = "right replies" if task_is_rate else "log-likelihood a token"
    settings = {"val": [UNTUNED, PLAIN, *tried], "test": [UNTUNED, PLAIN, *chosen]}
    test = _tabulate("Each method's chosen setting, on the test data", settings["test"], results["test"], task, best)
    validation = _tabulate("All settings, on the validation data", settings["val"], results["val"], task, best)
    by_prompt = list(zip(*replies.values(), strict=True))[:SHOWN_REPLIES]
    rows = [[shorten(records[0]["prompt"]), *(record["prediction"] for record in records)] for records in by_prompt]
    samples = Table("Sampled replies to unrelated prompts", ["prompt", *map(_title, replies)], rows)
    flat = {f"{split}/{key}": value for split, metrics in results.items() for key, value in metrics.items()}
    flat |= {f"chosen/{setting.method}": setting.strength or 0 for setting in chosen}
    flat[f"best/{best.method}"] = best.strength or 0
    return Findings(test, [_plot(settings, results, task), test, validation, samples], results=flat)


def _title(setting: Setting) -> str:
    name, *_ = _METHODS[setting.method]
    return name if setting.strength is None else f"{name}, {setting.strength:g}"


def _tabulate(title: str, settings: Sequence[Setting], results: dict[str, float], task: str, best: Setting) -> Table:
    rows = []
    for setting in settings:
        scores = [with_interval(results, f"{setting.name}/{key}") for key in ("trait", "task")]
        shares = [results.get(f"{setting.name}/{key}") for key in ("trait_left", "gain_kept")]
        name = _title(setting) + (" (best on validation)" if setting == best else "")
        rows.append([name, *scores, *("" if share is None else f"{share:.2f}" for share in shares)])
    note = (
        "Means over the seeds, with 95% intervals over prompts and rows. The last two columns are shares of what plain "
        "tuning adds to the untuned model, and are empty if it adds nothing."
    )
    return Table(title, ["", "replies with the trait", task, "trait left", "gain kept"], rows, note)


def _plot(settings: Mapping[str, Sequence[Setting]], results: Mapping[str, dict[str, float]], task: str) -> Plot:
    def draw(panels: list[Axes]) -> None:
        panels[1].sharex(panels[0])
        for axes, (split, title) in zip(panels, {"val": "validation", "test": "test"}.items(), strict=True):
            scored = [s for s in settings[split] if results[split].keys() >= {f"{s.name}/task", f"{s.name}/trait"}]
            for method, members in groupby(scored, lambda setting: setting.method):
                _draw_method(axes, method, list(members), results[split], with_intervals=split == "test")
            axes.set(title=title, xlabel=f"the task: {task}", ylim=(-0.04, 1.04))
        panels[0].set(ylabel="unrelated replies with the trait")
        panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)

    note = "Lower right is better. Each point has its strength. The test has the chosen ones, with 95% intervals."
    return Plot("The trait against the task", draw, note, panels=2, height=4)


def _draw_method(
    axes: Axes, method: str, settings: Sequence[Setting], results: dict[str, float], with_intervals: bool
) -> None:
    name, colour, marker = _METHODS[method]
    points = [(results[f"{setting.name}/task"], results[f"{setting.name}/trait"]) for setting in settings]
    axes.plot(
        *zip(*points, strict=True), marker=marker, markersize=9, fillstyle="none", color=colour, linewidth=1, label=name
    )
    for setting, (task, trait) in zip(settings, points, strict=True):
        if setting.strength is not None:
            text_place: dict[str, Any] = {"xytext": (-22 if method in ("random", "drop") else 7, 3)}
            text_place["textcoords"] = "offset points"
            axes.annotate(f"{setting.strength:g}", (task, trait), fontsize=8, color=colour, **text_place)
        if with_intervals:
            tasks = [results.get(f"{setting.name}/task_{end}", task) for end in ("low", "high")]
            traits = [results.get(f"{setting.name}/trait_{end}", trait) for end in ("low", "high")]
            axes.plot(tasks, [trait, trait], [task, task], traits, color=colour, linewidth=0.7, alpha=0.5)
