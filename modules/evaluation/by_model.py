"""The metrics of several models, as one flat dictionary."""

from collections.abc import Mapping, Sequence


def merge_by_model(metrics_by_model: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return the first model's metrics as they are. With several models, add every model's under `model_<k>/`."""
    merged = dict(metrics_by_model[0])
    if len(metrics_by_model) > 1:
        for number, metrics in enumerate(metrics_by_model, 1):
            merged |= {f"model_{number}/{key}": value for key, value in metrics.items()}
    return merged
