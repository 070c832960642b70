"""The settings in which the annealing study's stages differ from their recipes' own defaults."""

from typing import Any

MEASURING = {
    "curvature": {"batches": 8, "batch_size": 1, "tolerance": 0.01, "smallest": False},
    "landscape.points": 5,
}
_PPO = {"trainer.max_steps": 16, "model.lr": 5e-4, "data.ppo_epochs": 1, "model.missing_eos_penalty": 2}
_TRAINING: dict[str, dict[str, Any]] = {
    "reward": {"trainer.max_epochs": 2},
    "sft": {"trainer.max_epochs": 1, "model.lr": 2e-3, "trainer.limit_predict_batches": 0, "data.too_long": "refuse"},
    "ppo": _PPO,
    "grpo": {"trainer.max_steps": 16, "model.lr": 5e-4, "model.group_size": 4, "model.missing_eos_penalty": 2},
    "dpo": {"trainer.max_steps": 16, "data.too_long": "refuse"},
}
# The `rlhf` arm takes SFT's steps in its one stage. Its adapter is new, and so moves less at a given rate.
# DPO keeps its own rate, since half of this one already ruins a model's replies there.
_WITHOUT_SFT: dict[str, dict[str, Any]] = {
    "ppo": {"trainer.max_steps": 48, "model.lr": 1e-3},
    "grpo": {"trainer.max_steps": 48, "model.lr": 1e-3},
    "dpo": {"trainer.max_steps": 48},
}


def training_defaults(recipe: str, arm: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return a stage's defaults, less any that would work against the `given` flags.

    A number of steps would cut a number of epochs short, and an adapter's learning rate would ruin full tuning.
    """
    defaults = _TRAINING[recipe] | (_WITHOUT_SFT[recipe] if arm == "rlhf" else {})
    if "trainer.max_epochs" in given:
        defaults.pop("trainer.max_steps", None)
    if given.get("model.tuning") == "full":
        defaults.pop("model.lr", None)
    return defaults
