"""The `probe` subcommand of recipes.beliefs."""

from typing import get_args

from datamodules.beliefs.stories import Stories, Variation
from datamodules.errors import InputError, require_at_least
from modules.probing import read_states, survey_layers
from modules.probing.survey import guess_without_states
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
    models, chosen = subjects(model, compare), get_args(Variation) if variations is None else ["original", *variations]
    lead = f"Data: {data.describe()}, {4 * len(data.halves[1])} rows, in {folds} folds by {data.split}."
    guess_without_states(data.probe_set(models[0].chat), folds, data.seed)  # refuses too many folds
    run.begin(models[0].source, data.files.digests, lead)
    found = []
    for subject in models:
        results: dict[str, float] = {}
        for variation in dict.fromkeys(chosen):
            labelled, prefix = (
                data.probe_set(subject.chat, variation),
                "" if variation == "original" else f"{variation}/",
            )
            subject.require_room("The longest story", max(map(len, labelled.examples)))
            subject.on_batch = progress(f"Reading {variation}")
            states = read_states(subject, labelled, batch_size=subject.batch_size)
            rank = min(states.shape[2], *((~held_out).sum() for held_out in labelled.splits(folds, data.seed)))
            components = [] if prefix else [k for k in pca if k < rank]
            figures = survey_layers(
                states, labelled, None, folds, components, data.seed, c=c, standardise=False
            ).results
            results |= {
                prefix + key: x for key, x in (figures | guess_without_states(labelled, folds, data.seed)).items()
            }
        found.append((subject.hparams["name"], results | {"parameters": subject.backbone.model.num_parameters()}))
        subject.release()
    run.finish(lead, report_probes_by_model(found, list(dict.fromkeys(chosen)), data.split))
