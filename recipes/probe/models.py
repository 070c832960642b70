"""The models that `recipes.probe` reads: a checkpoint serves wherever an export does."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from datamodules import InputError
from modules.backbone.subject import Subject
from modules.costom import CoSToM
from modules.dpo import DPO
from modules.grpo import GRPO
from modules.plansformer import Plansformer
from modules.ppo import PPO
from modules.sft import SFT
from modules.training.tuner import Tuner
from recipes.runtime.checkpoints import open_checkpoint
from recipes.runtime.export import export
from recipes.runtime.subjects import subjects

_MODULES: tuple[type[Tuner], ...] = (SFT, DPO, PPO, GRPO, CoSToM, Plansformer)
_LANGUAGE_MODELS = {module.recipe: module for module in _MODULES}


@contextmanager
def opened_models(model: Any, others: Sequence[str] = ()) -> Iterator[list[Subject]]:
    """Yield the model that the flags name, and then the `others`. A checkpoint is exported for the while."""
    names = [model.name, *others]
    with TemporaryDirectory() as scratch:
        first, *rest = (_loadable(name, Path(scratch, str(place))) for place, name in enumerate(names))
        opened = subjects({**model, "name": first}, rest)
        for subject, name in zip(opened, names, strict=True):
            subject.name = name
        yield opened


def _loadable(name: str, folder: Path) -> str:
    """Return a model's name, or for a checkpoint the folder to which it has been exported."""
    path = Path(name).expanduser()
    if path.suffix != ".ckpt":
        return name
    if not path.is_file():
        raise InputError(f"There is no checkpoint at {name}. Check the path.")
    recipe = open_checkpoint(path).get("glassfit", {}).get("recipe")
    if recipe not in _LANGUAGE_MODELS:
        raise InputError(f"{name} is no checkpoint of {', '.join(_LANGUAGE_MODELS)}. Name a language model's export.")
    with redirect_stdout(io.StringIO()):
        export(_LANGUAGE_MODELS[recipe], ckpt_path=str(path), output=str(folder))
    return str(folder)
