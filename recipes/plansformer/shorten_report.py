"""The rounds of `shorten`, side by side."""

from recipes.plansformer.report import PARTS
from recipes.runtime.report.sections import Findings, Table, with_interval


def report_rounds(rounds: dict[str, dict[str, float]]) -> Findings:
    """Return a table for each test set, and one of the training plans, with a row for the start and for each round."""
    tables = [_tabulate_tests(rounds, part, title) for part, title in PARTS.items() if f"{part}/n" in rounds["start"]]
    rows = [
        [name, f"{metrics['data/train/shortened']:.3f}", f"{metrics['data/train/cost_over_teacher']:.3f}"]
        for name, metrics in rounds.items()
    ]
    note = "A problem keeps its teacher's plan until a valid sample costs less."
    training = Table("Training plans", ["round", "share shortened", "cost over the teacher's"], rows, note)
    results = {f"{name}/{key}": value for name, metrics in rounds.items() for key, value in metrics.items()}
    sections = [*tables, training]
    return Findings(sections[0], list(sections), results=results, further_summaries=[training] if tables else [])


def _tabulate_tests(rounds: dict[str, dict[str, float]], part: str, title: str) -> Table:
    keys = [f"{part}/{key}" for key in ("valid", "optimal", "length_ratio")]
    rows = [[name, *(with_interval(metrics, key) for key in keys)] for name, metrics in rounds.items()]
    note = (
        f"One greedy plan for each of {rounds['start'][f'{part}/n']:.0f} problems, with 95% intervals. The length "
        "ratio is over valid plans alone, so read it beside their share."
    )
    return Table(title, ["round", "valid", "optimal", "length ratio"], rows, note)
