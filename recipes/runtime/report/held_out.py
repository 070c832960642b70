"""What was kept out of a score because the model had been trained on it."""

from datamodules.batching import WindowDataModule
from datamodules.splits import Split

_SPLIT_NAMES = {"val": "validation", "test": "test"}
_SCORED_SPLITS: dict[str, tuple[Split, ...]] = {"fit": ("val", "test"), "validate": ("val",), "test": ("test",)}


def count_seen(data: WindowDataModule, stage: str) -> dict[str, float]:
    """Return `data/<split>/seen_prompts` for each split.

    Where the model's history is not all known, a 0 is left out.
    """
    counts = _seen_in(data, stage)
    return {f"data/{split}/seen_prompts": count for split, count in counts.items() if count or data.history.complete}


def describe_seen(data: WindowDataModule, stage: str) -> str:
    """Return a sentence for each split that held trained rows, and one if there may be more."""
    counts = _seen_in(data, stage)
    sentences = []
    for split, count in counts.items():
        if count and split in data.splits_with_trained_rows:
            sentences.append(f"The {_SPLIT_NAMES[split]} score includes {count:,} examples that were trained on.")
        elif count:
            sentences.append(f"Left out of the {_SPLIT_NAMES[split]} score, as trained on: {count:,} examples.")
    if counts and not data.history.complete:
        sentences.append("There is no record of all that this model was trained on, so a score may include some of it.")
    return " ".join(sentences)


def _seen_in(data: WindowDataModule, stage: str) -> dict[Split, int]:
    if stage not in _SCORED_SPLITS:
        return {}
    counts = data.seen_counts()
    scored = [split for split in _SCORED_SPLITS[stage] if split in counts]
    return {split: counts[split] for split in scored if counts[split] or data.has_split(split)}
