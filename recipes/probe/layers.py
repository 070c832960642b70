"""The `layers` subcommand: where a label is represented, in one model or several."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from datamodules.errors import require_at_least
from datamodules.records import Files
from datamodules.text.encoding import Encoder
from datamodules.text.probes import read_probe_set
from modules.evaluation.by_model import merge_by_model
from modules.probing import Fitter, Survey, check_labels, choose_layers, probe_layers, score_baselines
from modules.probing.comparison import compare_probes
from modules.probing.survey import DEFAULT_PCA
from recipes.probe.models import opened_models
from recipes.runtime.report.probes import (
    plot_probes_by_layer,
    tabulate_probe_differences,
    tabulate_probes,
    tabulate_probes_by_model,
)
from recipes.runtime.report.sections import Findings, Plot, Table
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import progress


@dataclass
class LabelledRows:
    """The rows to probe.

    Args:
        path: Rows in any fine-tuning format, with a `label` or several `label_<name>`, and perhaps a `group`.
        columns: Reads any other layout, as in '{text: review, label: stars}'.
    """

    path: str
    columns: dict[str, str | None] | None = None


@dataclass(frozen=True)
class ProbeOptions(Fitter):
    """How the probes are fitted and scored.

    Args:
        layers: The blocks to read. By default all.
        folds: Cross-validate over this many folds of groups. 1 holds out a quarter of them.
        pca: For each k, a control that sees only the first k principal components.
    """

    layers: list[int] | None = None
    folds: int = 5
    pca: tuple[int, ...] = DEFAULT_PCA


def layers(run: Run, model: Model, data: LabelledRows, probes: ProbeOptions, compare: list[str] | None = None) -> None:
    """Probe every layer of a model, an export or a checkpoint for the labels of your rows.

    Args:
        compare: Further models. Their differences are paired by row.
    """
    require_at_least(1, "probes", folds=probes.folds, pca=min(probes.pca, default=None))
    files = Files()
    with opened_models(model, compare or ()) as models:
        labelled = []
        for subject in models:
            choose_layers(subject, probes.layers)
            encoder = Encoder(subject.chat)
            rows = read_probe_set(files, data.path, encoder, subject.max_length, data.columns, only_for_probes=True)
            labelled.append(rows)
        first = labelled[0]
        check_labels(first, probes.folds, run.seed)
        lead = f"Data: {data.path}, {len(first.examples):,} rows in {len(set(first.group_names())):,} groups."
        run.begin(models[0].source, files.digests, lead)
        settings = asdict(probes)
        settings.update(seed=run.seed, baselines=score_baselines(first, probes.folds, run.seed))
        surveys = []
        for subject, rows in zip(models, labelled, strict=True):
            subject.on_batch = progress("Reading")
            surveys.append(probe_layers(subject, rows, batch_size=subject.batch_size, **settings))
            subject.release()
    with run.folder.staged("probes.safetensors") as path:
        surveys[0].probes.save(path)
    run.finish(lead, _report([subject.name for subject in models], surveys))


def _report(names: Sequence[str], surveys: Sequence[Survey]) -> Findings:
    results = merge_by_model([survey.results for survey in surveys])
    tables = []
    for name, survey in zip(names, surveys, strict=True):
        tables += tabulate_probes(survey.results, "probes", name)
    by_model = {
        f"{number}: {name}": survey.results for number, (name, survey) in enumerate(zip(names, surveys, strict=True), 1)
    }
    sections: list[Table | Plot] = [plot_probes_by_layer("Probe accuracy by layer", by_model), *tables]
    briefs = [_in_brief(table) for table in tables]
    if len(surveys) > 1:
        results |= compare_probes([survey.hits for survey in surveys])
        labels = list(surveys[0].hits)
        briefs = [tabulate_probes_by_model(names, labels, results), tabulate_probe_differences(names, labels, results)]
        sections[1:1] = briefs
    return Findings(briefs[0], sections, results=results, further_summaries=briefs[1:])


def _in_brief(table: Table) -> Table:
    """Leave out two scores, so that the controls fit a terminal."""
    kept = [place for place, column in enumerate(table.columns) if column not in ("F1", "AUROC")]
    rows = [[row[place] for place in kept] for row in table.rows]
    return replace(table, columns=[table.columns[place] for place in kept], rows=rows)
