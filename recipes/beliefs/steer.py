"""The `steer` subcommand: the paper's comparison of CAA and ITI."""

from datamodules.beliefs.stories import Stories
from modules.backbone.subject import Subject
from modules.beliefs.steering import SteeringComparison
from recipes.beliefs.report import report_steering
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import progress


def steer(
    run: Run,
    model: Model,
    data: Stories,
    layers: list[int] | None = None,
    caa_alphas: tuple[float, ...] = (1.0, 1.5, 2.0),
    heads: tuple[int, ...] = (4, 16),
    iti_alphas: tuple[float, ...] = (5.0, 10.0, 20.0),
    random: int = 5,
) -> None:
    """Steer towards right answers on beliefs with CAA and ITI, beside random directions.

    Args:
        layers: Where to try CAA. By default up to ten, evenly spread.
        caa_alphas: Multiples of the difference of means.
        heads: How many ITI may shift.
        iti_alphas: Multiples of each head's standard deviation.
        random: How many directions to draw for each chosen vector, in its places and with its norm.
    """
    subject = Subject(**model)
    comparison = SteeringComparison(subject, data, layers, caa_alphas, heads, iti_alphas, random)
    lead = (
        f"Model: {model.name}. Data: {data.describe()}. Vectors come from Forward Belief in {len(comparison.train)} "
        f"templates, settings are chosen on {len(comparison.val)} more, and {len(comparison.test)} are tested."
    )
    run.begin(subject.source, data.files.digests, lead)
    result = comparison.run(run.seed, progress)
    for method, vector in result.vectors.items():
        with run.folder.staged(f"{method}.safetensors") as path:
            vector.save(path)
    run.finish(lead, report_steering(result.metrics, result.val_correct, result.settings))
