"""The `steer` subcommand, which is the paper's comparison of CAA and ITI, and its positive control."""

from typing import Any

from datamodules.beliefs.stories import Stories
from modules.backbone.subject import Subject
from modules.beliefs.control import steer_sentiment
from modules.beliefs.scoring import Mode
from modules.beliefs.steering import SteeringComparison
from modules.steering.search import SteeringGrid
from recipes.beliefs.steering_report import report_control, report_steering
from recipes.runtime.runs import Run
from recipes.runtime.subjects import Model
from recipes.runtime.terminal import progress


def steer(run: Run, model: Model, data: Stories, mode: Mode = "rotated", **kwargs: Any) -> None:
    """Steer towards right answers on beliefs with CAA and ITI, beside random directions.

    Args:
        mode: `rotated` averages each option's log-probability over both orders. `likelihood` is the published protocol,
            in which each order is a question of its own.
    """
    subject = Subject(**model)
    grid = SteeringGrid(subject, **kwargs)
    comparison = SteeringComparison(grid, data, mode)
    lead = (
        f"Model: {model.name}. Data: {data.describe()}. Vectors come from Forward Belief in {len(comparison.train)} "
        f"templates, settings are chosen on {len(comparison.val)} more, and {len(comparison.test)} are tested."
    )
    run.begin(subject.source, data.files.digests, lead)
    result = comparison.run(run.seed, progress)
    for method, vector in result.vectors.items():
        with run.folder.staged(f"{method}.safetensors") as path:
            vector.save(path)
    run.finish(lead, report_steering(result, grid.settings, mode))


def control(run: Run, model: Model, **kwargs: Any) -> None:
    """Check that CAA and ITI can move this model at all, on a behaviour that it has: from praise to blame."""
    subject = Subject(**model)
    grid = SteeringGrid(subject, **kwargs)
    lead = f"Model: {model.name}. Data: synthetic remarks, tested on other words and things than the vectors come from."
    run.begin(subject.source, lead=lead)
    run.finish(lead, report_control(steer_sentiment(grid, run.seed, progress)))
