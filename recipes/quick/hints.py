"""The flags that most runs need, and the advice for one that is mistyped."""

import difflib
from collections.abc import Sequence

# A subcommand's help begins with those of these flags that it has.
COMMON_FLAGS = {
    "--model.name": "a hub id, a local model folder, or an earlier run's export",
    "--data.path": "your data",
    "--data.source": "which data set or format that is",
    "--preset": "start from a shipped configuration",
    "--run_dir": "where the results go; by default a new folder under runs/",
    "--ckpt_path": "`last` takes the latest checkpoint of --run_dir",
    "--data.batch_size": "examples per device and step",
}
TRAINING_FLAGS = {
    "--model.lr": "the peak learning rate",
    "--model.tuning": "lora, qlora or full",
    "--trainer.max_epochs": "how long to train",
    "--trainer.devices": "how many GPUs",
    "--curvature.every_n_steps": "how often to measure the Hessian; 0 for never",
}


def advise(typed: str, flags: Sequence[str]) -> str:
    """Return the sentence that follows the refusal of an unknown flag."""
    nearest = _nearest_flag(typed, flags)
    return f"Did you mean {nearest}?" if nearest else "See --help."


def _nearest_flag(typed: str, flags: Sequence[str]) -> str | None:
    """Return a flag that ends as the typed one does, as --model.lr for --lr, or else one spelled much like it."""
    last_part = typed.removeprefix("--").rpartition(".")[2].replace("-", "_")
    same_ending = [flag for flag in flags if flag.endswith((f".{last_part}", f"--{last_part}"))]
    same_ending.sort(key=lambda flag: flag not in COMMON_FLAGS | TRAINING_FLAGS)
    return next(iter(same_ending or difflib.get_close_matches(typed, flags, n=1, cutoff=0.75)), None)
