"""The `probe` and `study` subcommands of recipes.beliefs."""

from collections.abc import Sequence
from typing import Any, get_args

from datamodules.beliefs.stories import Stories, Variation
from datamodules.errors import InputError, require_at_least
from modules.backbone.subject import Subject
from modules.beliefs.probing import probe_beliefs
from modules.probing import check_labels
from recipes.beliefs.report import report_probes_by_model
from recipes.runtime.flags import refuse_unused_in_stage
from recipes.runtime.runs import Run
from recipes.runtime.stages import Flags, Stages, as_flags, check_flags
from recipes.runtime.subjects import Model, subjects
from recipes.runtime.terminal import progress

FOLDS = 5
TRAINING_FILE = "beliefs.jsonl"
_TUNING = {"model.lr": 1e-3, "trainer.max_epochs": 3, "data.val_fraction": 0}


def probe(
    run: Run,
    model: Model,
    data: Stories,
    compare: list[str] | None = None,
    variations: list[Variation] | None = None,
    folds: int = FOLDS,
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
    lead = _begin(run, models[0], data, folds)
    _probe_and_report(run, lead, [(subject.name, subject) for subject in models], data, prompts, folds, pca=pca, c=c)


def study(run: Stages, model: Model, data: Stories, compare: list[str] | None = None, sft: Flags = None) -> None:
    """Probe a model for beliefs before and after SFT on other stories' belief questions, beside any further models.

    Args:
        compare: Further models, such as other sizes, or a base model beside its instruction-tuned one.
        sft: Flags of recipes.sft, as in --sft.trainer.max_epochs 1.
    """
    first, *others = subjects(model, compare)
    folder = run.folder.path.absolute()
    given = {"model": first.source_flags, "data.path": str(folder / TRAINING_FILE), "seed_everything": run.seed}
    tuning = as_flags(_TUNING, given, sft)
    refuse_unused_in_stage(check_flags("--sft", "sft", "fit", tuning), run.typed_flags, "sft.")
    lead = _begin(run, first, data, FOLDS)
    run.folder.write_rows(TRAINING_FILE, data.training_rows())
    run.stage("sft", "sft", "fit", tuning)
    _, tuned = subjects(model, [str(folder / "sft/export")])
    models = [(first.name, first), (f"{first.name}, after SFT", tuned), *((other.name, other) for other in others)]
    _probe_and_report(run, lead, models, data, ["original"], FOLDS)


def _begin(run: Run, first: Subject, data: Stories, folds: int) -> str:
    """Check the data and begin the run. Return the report's first line."""
    lead = f"Data: {data.describe()}, {4 * len(data.halves[1])} rows, in {folds} folds by {data.split}."
    check_labels(data.probe_set(first.chat), folds, data.seed)  # refuses too many folds
    run.begin(first.source, data.files.digests, lead)
    return lead


def _probe_and_report(
    run: Run,
    lead: str,
    models: Sequence[tuple[str, Subject]],
    data: Stories,
    prompts: Sequence[Variation],
    folds: int,
    **settings: Any,
) -> None:
    surveys = []
    for name, subject in models:
        surveys.append((name, probe_beliefs(subject, data, prompts, folds, progress=progress, **settings)))
        subject.release()
    run.finish(lead, report_probes_by_model(surveys, prompts, data.split))
