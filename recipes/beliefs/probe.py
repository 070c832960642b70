"""The `probe` subcommand of recipes.beliefs."""

from typing import get_args

from datamodules.beliefs.stories import Stories, Variation
from datamodules.errors import InputError, require_at_least
from modules.beliefs.probing import probe_beliefs
from modules.probing import check_labels
from recipes.beliefs.report import report_probes_by_model
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model, subjects
from recipes.runtime.terminal import progress


def probe(
    run: Run,
    model: Model,
    data: Stories,
    compare: list[str] | None = None,
    variations: list[Variation] | None = None,
    folds: int = 5,
    pca: tuple[int, ...] = (2, 10, 100, 1000),
    c: float = 10.0,
) -> None:
    """Probe every layer for what the protagonist believes, and for what is true.

    Args:
        compare: Further models, to set beside the first.
        variations: Of the prompt, besides the original. By default all four.
        folds: Each row is scored once, by a probe fitted on the other folds.
        pca: Controls on the original prompt that see only this many principal components. Too many are passed over.
        c: The inverse of the L2 penalty, on unscaled states.
    """
    require_at_least(1, "", folds=folds, pca=min(pca, default=1))
    if c <= 0:
        raise InputError("--c must be above 0.")
    models = subjects(model, compare)
    prompts = list(get_args(Variation) if variations is None else dict.fromkeys(["original", *variations]))
    lead = f"Data: {data.describe()}, {4 * len(data.halves[1])} rows, in {folds} folds by {data.split}."
    check_labels(data.probe_set(models[0].chat), folds, data.seed)  # refuses too many folds
    run.begin(models[0].source, data.files.digests, lead)
    results_by_model = []
    for subject in models:
        results_by_model.append((subject.name, probe_beliefs(subject, data, prompts, folds, pca, c, progress)))
        subject.release()
    run.finish(lead, report_probes_by_model(results_by_model, prompts, data.split))
