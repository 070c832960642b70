"""What a model was trained on, as its checkpoint or its export remembers it.

A checkpoint holds all of it. An export is meant to be published, so it holds only a description and a random id. The
rows' fingerprints and the data's full paths are filed under that id, in the run folder and in the user's cache.
"""

import json
import secrets
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from datamodules import InputError
from datamodules.downloads import cache_folder
from datamodules.fingerprints import Fingerprints
from datamodules.holdout import TrainingHistory
from datamodules.stored_formats import FORMAT_VERSIONS, require_known_format
from recipes.runtime.run_folder import RunFolder

RECORDS = "trained_rows"
_SCORING_FLAGS = (  # of the model
    *("reward", "reward_weights", "watch", "reward_label", "reward_sees", "answer_after", "temperature"),
    *("beta", "loss_type", "label_smoothing"),
)


@dataclass(frozen=True)
class Provenance:
    """The record of how a run trained its model: its flags, and the rows that it saw.

    Args:
        recipe: The run's recipe, or None for a model that glassfit has not trained.
        data_flags: Its --data flags.
        seed: Its --seed_everything.
        history: The fingerprints of the rows that it and the runs before it trained on.
        earlier_runs: The descriptions of those runs, the first one first.
        model_flags: Those of its --model flags that a score depends on. A reward may be code, so an export's own
            description never gives them.
        run_id: What its record is filed under.
    """

    recipe: str | None = None
    data_flags: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    history: TrainingHistory = field(default_factory=TrainingHistory)
    earlier_runs: list[dict[str, Any]] = field(default_factory=list)
    model_flags: dict[str, Any] = field(default_factory=dict)
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))

    def of_run(self, recipe: str, config: dict[str, Any], trained: Fingerprints) -> "Provenance":
        """Return the provenance of a run that begins with this one, and trains on the rows with the fingerprints
        `trained`.
        """
        history = replace(self.history, latest=self.history.latest | trained)
        model_flags = {flag: value for flag, value in config["model"].items() if flag in _SCORING_FLAGS}
        seed = config["seed_everything"]
        return replace(
            self, recipe=recipe, data_flags=config["data"], model_flags=model_flags, seed=seed, history=history
        )

    def to_checkpoint(self) -> dict[str, Any]:
        return vars(self) | {"history": _as_tensors(self.history), "complete": self.history.complete}

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> "Provenance":
        stored = dict(checkpoint["provenance"])
        history = _as_history(stored.pop("history"), stored.pop("complete"))
        return cls(history=history, **stored)

    def describe(self, step: int | None) -> dict[str, Any]:
        """Return what an export says of its training. It names the data's files, but not their folders."""
        data_flags = {flag: without_folder(value) for flag, value in self.data_flags.items()}
        run = {"recipe": self.recipe, "step": step, "seed": self.seed, "data": data_flags}
        return run | {"run_id": self.run_id, "earlier_runs": self.earlier_runs}

    @classmethod
    def from_export(cls, run_folder: Path | None, description: dict[str, Any]) -> "Provenance":
        """Read an export's provenance.

        Where its record is not to be found, the history is incomplete and the data's files have bare names.
        """
        described = cls(
            description["recipe"],
            description["data"],
            description["seed"],
            TrainingHistory(complete=False),
            description["earlier_runs"],
            run_id=description["run_id"],
        )
        for folder in filter(None, [run_folder, cache_folder()]):
            if (path := folder / RECORDS / described._file_name).is_file():
                return described._with_record(path)
        return described

    def file_record(self, run: RunFolder | None) -> None:
        """Write the record of trained rows to the run folder and to the cache.

        The copy in the cache serves an export that is moved out of its run folder.
        """
        if run:
            self._write_record(run.path)
        with suppress(InputError, OSError):  # a node may have no home folder to write to
            self._write_record(cache_folder())

    @property
    def _file_name(self) -> str:
        return f"{self.run_id}.safetensors"

    def _write_record(self, folder: Path) -> None:
        about = {
            "format_version": FORMAT_VERSIONS["trained_rows"],
            "complete": self.history.complete,
            "data": self.data_flags,
        }
        about["model"] = self.model_flags
        with RunFolder(folder / RECORDS).staged(self._file_name) as path:
            save_file(_as_tensors(self.history), path, {"glassfit": json.dumps(about)})

    def _with_record(self, path: Path) -> "Provenance":
        try:
            with safe_open(path, "pt") as record:
                about = json.loads(record.metadata()["glassfit"])
                tensors = {name: record.get_tensor(name) for name in ("latest", "earlier")}
        except SafetensorError as error:
            raise InputError(f"{path} is damaged. Delete it, and run `export` on the run's checkpoint.") from error
        require_known_format("trained_rows", about["format_version"], path)
        return replace(
            self, data_flags=about["data"], model_flags=about["model"], history=_as_history(tensors, about["complete"])
        )


def without_folder(value: Any) -> Any:
    """Return a path's last part. A hub id, or any other value, stays as it is."""
    if isinstance(value, list):
        return list(map(without_folder, value))
    is_path = isinstance(value, str) and (value.startswith(("~", ".")) or Path(value).is_absolute())
    return Path(value).name if is_path else value


def _as_tensors(history: TrainingHistory) -> dict[str, torch.Tensor]:
    return {"latest": torch.tensor(history.latest.keys), "earlier": torch.tensor(history.earlier.keys)}


def _as_history(tensors: dict[str, torch.Tensor], complete: bool) -> TrainingHistory:
    return TrainingHistory(Fingerprints(tensors["latest"].numpy()), Fingerprints(tensors["earlier"].numpy()), complete)
