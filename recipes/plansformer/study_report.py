"""The Plansformer paper's six arms, side by side."""

from matplotlib.axes import Axes

from modules.evaluation.seeds import mean_over_seeds
from recipes.plansformer.report import PARTS
from recipes.runtime.report.probes import best_layer
from recipes.runtime.report.sections import Findings, Plot, Table, with_interval

Results = dict[str, dict[str, float]]  # by arm


def report_plan_arms(by_seed: dict[int, Results]) -> Findings:
    """Return the tables and plots that set the study's arms side by side, as means over the seeds."""
    trials = list(by_seed.values())
    arms = {arm: mean_over_seeds([trial[arm] for trial in trials]) for arm in trials[0]}
    parts = {part: title for part, title in PARTS.items() if all(f"{part}/n" in metrics for metrics in arms.values())}
    tables = [*(_compare(arms, part, title) for part, title in parts.items()), _training_sets(arms)]
    first = tables[0]
    summary = Table(first.title, first.columns[:6], [[cell.split("\n")[0] for cell in row[:6]] for row in first.rows])
    results = {f"{arm}/{key}": value for arm, metrics in arms.items() for key, value in metrics.items()}
    if len(trials) > 1:
        tables.insert(-1, _each_seed(by_seed, parts))
    return Findings(summary, [*([_plot(arms, parts)] if parts else []), *tables], results=results)


def _each_seed(by_seed: dict[int, Results], parts: dict[str, str]) -> Table:
    trials = list(by_seed.values())
    rows = [
        [arm, *(", ".join(f"{trial[arm][f'{part}/valid']:.3f}" for trial in trials) for part in parts)]
        for arm in trials[0]
    ]
    seeds = ", ".join(map(str, by_seed))
    note = f"Seeds {seeds}. The other tables' intervals are over problems, and leave out this spread."
    return Table("Valid plans, by seed", ["arm", *parts.values()], rows, note)


def _inside(results: dict[str, float], part: str) -> str | None:
    """Return the keys' prefix for the validity probe, at the layer that was best on validation."""
    layer = best_layer(results, "probes", "validity")
    return prefix if f"{(prefix := f'{part}/probes/validity/layer_{layer}')}/auroc" in results else None


def _compare(arms: Results, part: str, title: str) -> Table:
    rows = []
    for arm, metrics in arms.items():
        keys = [f"{part}/{key}" for key in ("valid", "optimal", "rank/strict", "rank/auroc")]
        probe = _inside(metrics, part)
        keys += [f"{probe}/auroc", f"{probe}/f1", f"{probe}/control/permuted", f"{part}/probes/validity/control/words"]
        rows.append([arm, *(with_interval(metrics, key) for key in keys)])
    first = next(iter(arms.values()))
    columns = ["arm", "valid", "optimal", "rank: strict", "rank: AUROC"]
    columns += ["probe: AUROC", "probe: F1", "permuted", "words"]
    note = (
        f"{first[f'{part}/n']:.0f} problems, with 95% intervals. A random walk with a simulator passes the goal in "
        f"{first[f'{part}/control/random_walk']:.3f}. The probe is for an action's validity, at the layer that was "
        "best on validation problems; permuted and words are its controls' accuracies, where chance is 0.5."
    )
    return Table(title, columns, rows, note)


def _plot(arms: Results, parts: dict[str, str]) -> Plot:
    def draw(panels: list[Axes] | Axes) -> None:
        for axes, (part, title) in zip(panels if isinstance(panels, list) else [panels], parts.items(), strict=True):
            for name, marker in (("inside: probe AUROC", "o"), ("generated: rank AUROC", "s"), ("valid plans", "x")):
                keys = {"o": "{probe}/auroc", "s": f"{part}/rank/auroc", "x": f"{part}/valid"}
                values = [
                    arm_metrics.get(keys[marker].format(probe=_inside(arm_metrics, part)), float("nan"))
                    for arm_metrics in arms.values()
                ]
                axes.plot(values, list(arms), marker, label=name, clip_on=False)
            axes.set(title=title, xlim=(0, 1))
            axes.invert_yaxis()
            axes.grid(axis="y", alpha=0.3)
            axes.label_outer()
        axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)

    return Plot("What each model knows inside, beside what it generates", draw, panels=len(parts))


def _training_sets(arms: Results) -> Table:
    first = next(iter(arms.values()))
    covered = [key for key in first if key.endswith("/coverage")]
    keys = ["data/train/problems", "data/train/plan_length", "data/test/recur_up_to_renaming", *covered]
    columns = ["arm", "distinct problems", "steps a plan", "test problems that recur up to renaming"]
    columns += [f"states covered, size {key.split('/')[2].removeprefix('size_')}" for key in covered]
    rows = [
        [arm, *(f"{round(metrics[key], 3):,g}" if key in metrics else "" for key in keys)]
        for arm, metrics in arms.items()
    ]
    return Table("The training sets", columns, rows)
