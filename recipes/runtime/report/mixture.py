"""What each file of a mixture gave to training."""

from datamodules.batching import WindowDataModule
from datamodules.text.datamodule import TextDataModule


def count_mixed(data: WindowDataModule) -> dict[str, float]:
    """Return `data/mix/<n>/rows` for each file that was mixed in, from 1."""
    counts = data.mixed_row_counts() if isinstance(data, TextDataModule) else []
    return {f"data/mix/{number}/rows": count for number, count in enumerate(counts, 1)}


def describe_mixture(data: WindowDataModule) -> str:
    """Return a sentence on the mixed files' rows and shares, if there are any."""
    if not (isinstance(data, TextDataModule) and (counts := data.mixed_row_counts())):
        return ""
    total = len(data.encoded["train"])
    shares = [
        f"{count:,} ({count / total:.1%}) from the {mixed.available:,} of {mixed.path}"
        for mixed, count in zip(data.splits.mixed, counts, strict=True)
    ]
    sentences = [f"Mixed into the {total:,} training rows: {'; '.join(shares)}."]
    for mixed in data.splits.mixed:
        if mixed.held_out:
            sentences.append(f"Not drawn from {mixed.path}, as they overlap held-out rows: {mixed.held_out:,}.")
    return " ".join(sentences)
