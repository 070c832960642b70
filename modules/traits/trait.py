"""A trait: a named direction in one layer of a model's residual stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from datamodules.errors import InputError
from datamodules.fingerprints import digest_of
from datamodules.records import as_key
from modules.backbone import ModelSource
from modules.backbone.blocks import find_language_model
from modules.probing import choose_layers
from modules.steering.vector import VECTOR_FILE, Steering


@dataclass(frozen=True)
class Trait:
    """A steering vector at one layer, under the name that its metrics have."""

    name: str
    steering: Steering

    @classmethod
    def load(cls, path: str | Path) -> "Trait":
        """Open a saved vector, or the folder of a `vector` run. The trait is named after that file or folder."""
        steering = Steering.load(path)
        if steering.site != "residual" or len(steering.shifts) != 1:
            raise InputError(f"{path} is not a direction in one layer's states. Make one with `beliefs vector`.")
        place = Path(path).expanduser().absolute()
        place = place.parent if place.name == VECTOR_FILE else place
        trait = cls(as_key(place.name.removesuffix(".safetensors")), steering)
        if not 0 < trait.vector.norm() < float("inf"):
            raise InputError(f"{path} has no direction, since its length is {trait.vector.norm():g}. Learn it again.")
        return trait

    @property
    def layer(self) -> int:
        return next(iter(self.steering.shifts))

    @property
    def vector(self) -> Tensor:
        return self.steering.shifts[self.layer]

    @property
    def digest(self) -> str:
        return digest_of((self.layer, self.vector.tolist()))

    def require_fit(self, module: nn.Module, any_model: bool = False, any_model_flag: str = "traits.any_model") -> None:
        """Refuse a module whose base model is not the one that the vector was made for. This loads no weights."""
        source = getattr(module, "source", None)
        model = source if isinstance(source, ModelSource) else find_language_model(module)
        if model is None:
            raise InputError("A trait's direction needs a module that holds a Hugging Face language model.")
        if not any_model:
            name = model.base if isinstance(model, ModelSource) else str(model.name_or_path)
            self.steering.require_model(name, adapted=False, flag=any_model_flag)
        self.steering.require_width(model.config.get_text_config().hidden_size)
        choose_layers(module, [self.layer])

    def project(self, states: Tensor) -> Tensor:
        """Return how far each of the states, [..., hidden], lies along the vector, in multiples of it."""
        return states.float().cpu() @ self.vector / self.vector.square().sum()

    def random_like(self, seed: int) -> "Trait":
        """Return a random direction of the same length, in the same layer."""
        return Trait(f"random_{seed}", self.steering.random_like(seed))


def load_traits(paths: Sequence[str | Path]) -> list[Trait]:
    """Open several traits, whose names must differ."""
    if isinstance(paths, str | Path) or not paths:
        raise InputError('Give the vectors as a list, as in ["runs/flattery"].')
    traits = [Trait.load(path) for path in paths]
    names = [trait.name for trait in traits]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two traits are named {twice[0]}, after their files or folders. Rename one.")
    return traits
