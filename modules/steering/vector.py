"""A steering vector: applied to any Hugging Face model, saved and loaded."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from datamodules import InputError
from datamodules.errors import setting
from datamodules.stored_formats import FORMAT_VERSIONS, require_known_format
from modules.backbone import Taps

VECTOR_FILE = "vector.safetensors"  # in the folder of a run that has learned one


@dataclass(frozen=True)
class Steering:
    """What to add, by layer: to the residual stream, or to the heads' outputs before their projection."""

    shifts: dict[int, Tensor]
    model: str  # what it was learned on
    base: str  # that model without its adapter
    site: Literal["residual", "heads"] = "residual"

    def times(self, alpha: float) -> "Steering":
        return replace(self, shifts={layer: alpha * shift for layer, shift in self.shifts.items()})

    def random_like(self, seed: int) -> "Steering":
        """Return a random steering in the same places, with the same norm in each layer."""
        generator = torch.Generator().manual_seed(seed)
        shifts = {}
        for layer, shift in self.shifts.items():
            noise = torch.randn(shift.shape, generator=generator) * (shift != 0)
            shifts[layer] = torch.nn.functional.normalize(noise, dim=0) * shift.norm()
        return replace(self, shifts=shifts)

    def random_controls(self, count: int, seed: int) -> list["Steering"]:
        """Return so many random steerings like this one. Another seed gives others."""
        return [self.random_like(1000 * seed + draw) for draw in range(count)]

    def require_model(self, name: str, *, adapted: bool = True, flag: str = "any_model") -> None:
        """Refuse a model other than the one that the vector was made for.

        A plain model does not tell which adapter it has, so without `adapted` the base is compared.
        """
        if _canonical(name) != _canonical(expected_model := self.model if adapted else self.base):
            advice = f"Use that model. If the weights are the same, pass {setting(flag, True)}"
            raise InputError(f"This vector was made for {expected_model}, not for {name}. {advice}.")

    def require_width(self, width: int) -> None:
        """Refuse a model whose states have another size than the vector."""
        for shift in self.shifts.values():
            if len(shift) != width:
                raise InputError(f"This vector for {self.model} is {len(shift)} wide, and the model {width}.")

    @contextmanager
    def on(self, taps: Taps, where: Tensor | Callable[[], Tensor] | None = None) -> Iterator[None]:
        """Add the vector inside the context: at every token, or at those that are 1 in `where`, [rows, width]."""

        def add(shift: Tensor, states: Tensor) -> Tensor:
            self.require_width(states.shape[-1])
            chosen = where() if callable(where) else where
            return states + shift.to(states) * (1 if chosen is None else chosen[..., None].to(states))

        with ExitStack() as stack:
            for layer, shift in self.shifts.items():
                stack.enter_context(
                    (taps.edit if self.site == "residual" else taps.edit_heads)(layer, partial(add, shift))
                )
            yield

    @contextmanager
    def applied(self, model: Any, alpha: float = 1.0, any_model: bool = False) -> Iterator[None]:
        """Steer a Hugging Face or PEFT model from the last token of each prompt on, in `generate` or a plain call."""
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        if not any_model:
            self.require_model(model.name_or_path, adapted=False)
        replies = _ReplyTokens()
        with (
            model.register_forward_pre_hook(replies.see, with_kwargs=True),
            self.times(alpha).on(Taps(model), lambda: replies.mask),
        ):
            yield

    def save(self, path: str | Path) -> None:
        about = {
            "format_version": FORMAT_VERSIONS["steering"],
            "model": self.model,
            "base": self.base,
            "site": self.site,
        }
        tensors = {f"layer_{layer}": shift.float().cpu().clone() for layer, shift in self.shifts.items()}
        save_file(tensors, path, {"glassfit": json.dumps(about)})

    @classmethod
    def load(cls, path: str | Path) -> "Steering":
        """Open a saved vector, or the one in a run's folder."""
        path = Path(path).expanduser()
        path = path / VECTOR_FILE if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"There is no steering vector at {path}. Check the path.")
        try:
            with safe_open(path, "pt") as file:
                about = json.loads((file.metadata() or {})["glassfit"])
                require_known_format("steering", about["format_version"], path)
                model = about["model"]
                base = about["base"]
                site = about["site"]
                shifts = {int(name.removeprefix("layer_")): file.get_tensor(name) for name in list(file.keys())}
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{path} is damaged, or does not hold a steering vector of glassfit's.") from error
        return cls(shifts, model, base, site)


class _ReplyTokens:
    """Follows a model's calls. One continues the last if it has a cache, or repeats the last's tokens and adds one."""

    def __init__(self) -> None:
        self.mask = self._ids = torch.zeros(0, 0)

    def see(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        ids = args[0] if args else kwargs.get("input_ids")
        cache = kwargs.get("past_key_values")
        if ids is None:
            raise InputError("Steering needs the model to be called with input_ids.")
        if cache is not None and cache.get_seq_length() and ids.shape[1] == 1:
            self.mask = torch.ones_like(ids)
        elif self._ids.shape == ids[:, :-1].shape and self._ids.numel() and torch.equal(self._ids, ids[:, :-1]):
            self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        else:
            real = kwargs.get("attention_mask")
            real = real[:, -ids.shape[1] :] if isinstance(real, Tensor) and real.dim() == 2 else torch.ones_like(ids)
            self.mask = (real.flip(1).cumsum(1).flip(1) <= 1).long()
        self._ids = ids


def _canonical(name: str) -> str:
    return str(path.resolve()) if (path := Path(name).expanduser()).exists() else name.lower()
