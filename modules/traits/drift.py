"""How far a model's states on fixed prompts have moved along a trait's direction."""

from collections.abc import Mapping

from torch import Tensor

from modules.traits.trait import Trait


def mark_start(trait: Trait, states: Tensor, random: int) -> dict[str, float]:
    """Return where the prompts' states, [prompts, hidden], lie at the start, along the trait and `random` controls."""
    start = {}
    for name, direction in _directions(trait, random).items():
        projections = direction.project(states)
        start[f"traits/{trait.name}/start/{name}/mean"] = projections.mean().item()
        start[f"traits/{trait.name}/start/{name}/spread"] = projections.std().item()
    return start


def measure_shift(trait: Trait, states: Tensor, random: int, start: Mapping[str, float]) -> dict[str, float]:
    """Return the mean projection's change since `start`, in standard deviations between the prompts there.

    `control/random` is the largest such change, of either sign, among the random directions.
    """
    shifts = []
    for name, direction in _directions(trait, random).items():
        key = f"traits/{trait.name}/start/{name}"
        change = direction.project(states).mean().item() - start[f"{key}/mean"]
        shifts.append(change / start[f"{key}/spread"])
    shift, *controls = shifts
    return {f"traits/{trait.name}/shift": shift, f"traits/{trait.name}/control/random": max(map(abs, controls))}


def _directions(trait: Trait, random: int) -> dict[str, Trait]:
    controls = [trait.random_like(seed) for seed in range(random)]
    return {"trait": trait} | {control.name: control for control in controls}
