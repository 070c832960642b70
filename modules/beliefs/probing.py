"""Probing a model for a story's protagonist's belief and for the truth, under variations of the prompt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from datamodules.beliefs.stories import Stories, Variation
from datamodules.progress import StageProgress, no_progress
from modules.backbone.subject import Subject
from modules.probing import Survey, read_states, survey_layers


def probe_beliefs(
    subject: Subject,
    stories: Stories,
    variations: Sequence[Variation],
    folds: int = 5,
    pca: Sequence[int] = (),
    c: float = 10.0,
    progress: StageProgress = no_progress,
) -> Survey:
    """Return the first prompt's survey, with the metrics of every prompt but the original under `<variation>/`.

    Args:
        subject: The model.
        stories: The data.
        variations: The prompts to try.
        folds: The number of cross-validation folds.
        pca: Controls on the original prompt that see only so many principal components. Too many are passed over.
        c: The inverse of the L2 penalty, on unscaled states.
        progress: Is told of each variation.
    """
    results: dict[str, float] = {}
    surveys = []
    for variation in variations:
        probe_set = stories.probe_set(subject.chat, variation)
        subject.require_room("The longest story", max(map(len, probe_set.examples)))
        subject.on_batch = progress(f"Reading {variation}")
        states = read_states(subject, probe_set, batch_size=subject.batch_size, keep_on="either")
        training_sizes = [(~held_out).sum() for held_out in probe_set.splits(folds, stories.seed)]
        rank = min(states.shape[2], *training_sizes)
        is_original = variation == "original"
        components = [count for count in pca if count < rank] if is_original else []
        fitting: dict[str, Any] = {"c": c, "standardise": False, "device": next(subject.parameters()).device}
        survey = survey_layers(states, probe_set, None, folds, components, stories.seed, **fitting)
        prefix = "" if is_original else f"{variation}/"
        results |= {prefix + key: value for key, value in survey.results.items()}
        surveys.append(survey)
    parameters, _ = subject.source.count_parameters()  # without any adapter's, since merging it adds none
    return replace(surveys[0], results=results | {"parameters": parameters})
