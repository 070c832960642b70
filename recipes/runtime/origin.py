"""The run that a command's model comes from: what it says of itself, and the rows that it has trained on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from datamodules import InputError
from datamodules.batching import ChatFormat
from datamodules.fingerprints import Fingerprints
from datamodules.holdout import TrainingHistory
from modules.backbone import ModelSource
from modules.backbone.export_settings import EXPORT_FILE, read_settings
from modules.backbone.loading import loading
from recipes.runtime.provenance import Provenance
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.version1 import Version1Run
from recipes.runtime.version1_configs import FLAGS_OF_VERSION_1


@dataclass(frozen=True)
class Origin:
    """The run, checkpoint or export that a model comes from, and what that says of its training.

    Args:
        provenance: What it says of itself.
        step: The optimiser steps that its run had taken, where that is known.
        version1_run: Its run, if that stored no fingerprints, so that they must be taken from the data again.
    """

    provenance: Provenance
    step: int | None = None
    version1_run: Version1Run | None = None

    @classmethod
    def of_model(cls, name: str) -> "Origin":
        """Return the origin of a hub id or a folder. A whole model that is no export has not been fine-tuned here."""
        folder = Path(name).expanduser().resolve()
        if not (folder / EXPORT_FILE).is_file():
            is_adapter = (folder / "adapter_config.json").is_file()
            return cls(Provenance(history=TrainingHistory(complete=not is_adapter)))
        with loading(name):
            settings = read_settings(folder / EXPORT_FILE)
        if description := settings.get("training"):
            return cls(Provenance.from_export(folder.parent, description), description["step"])
        return cls._of_version1(folder.parent, settings.get("recipe"), None)

    @classmethod
    def of_source(cls, source: ModelSource) -> "Origin":
        """Return an origin as `of_model` does, and also that of an export or an adapter from the hub."""
        if Path(source.name).is_dir():
            return cls.of_model(source.name)
        if description := source.settings.get("training"):
            return cls(Provenance.from_export(None, description), description["step"])
        is_tuned = source.adapter or (source.revision and "recipe" in source.settings)
        return cls(Provenance(history=TrainingHistory(complete=not is_tuned)))

    @classmethod
    def of_checkpoint(cls, path: Path, checkpoint: dict[str, Any]) -> "Origin":
        step = checkpoint["global_step"]
        if "provenance" in checkpoint:
            return cls(Provenance.from_checkpoint(checkpoint), step)
        return cls._of_version1(path.resolve().parent.parent, checkpoint["glassfit"]["recipe"], step)

    @classmethod
    def _of_version1(cls, folder: Path, recipe: str | None, step: int | None) -> "Origin":
        unknown = Provenance(recipe, FLAGS_OF_VERSION_1, history=TrainingHistory(complete=False))
        if not (recipe and RunFolder(folder).holds(recipe, "fit")):
            return cls(unknown, step)
        run = Version1Run(RunFolder(folder))
        return cls(unknown.of_run(recipe, run.config | {"data": run.data_flags}, Fingerprints()), step, run)

    def resolve(self, chat: ChatFormat) -> Provenance:
        """Return the provenance with its history. For a run of version 1, this reads its data."""
        if not self.version1_run:
            return self.provenance
        start = Origin.of_model(self.version1_run.config["model"]["name"])
        before = start.continued(chat)
        trained = self.version1_run.training_fingerprints(chat)
        complete = before.history.complete and trained is not None
        history = replace(before.history, latest=trained or Fingerprints(), complete=complete)
        return replace(self.provenance, history=history, earlier_runs=before.earlier_runs)

    def continued(self, chat: ChatFormat) -> Provenance:
        """Return what a new run from this model begins with."""
        inherited = self.resolve(chat)
        description = inherited.describe(self.step)
        earlier_runs = [*description.pop("earlier_runs"), description] if inherited.recipe else []
        return Provenance(history=inherited.history.continued(), earlier_runs=earlier_runs)

    def resumed(self, chat: ChatFormat, start: ModelSource, in_place: bool) -> Provenance:
        """Return what a run from this checkpoint goes on with. In another folder, it is a run of its own.

        Args:
            chat: The model's chat format.
            start: The model that the checkpoint's run began from.
            in_place: Whether the run goes on in its own folder.
        """
        if self.provenance.seed is None or self.version1_run:  # its rows are those that it is about to read again
            return Origin.of_source(start).continued(chat)
        return self.provenance if in_place else replace(self.provenance, run_id=Provenance().run_id)

    def require_unchanged_start(self, start: ModelSource) -> None:
        """Refuse a checkpoint whose run began from an export that further training has since replaced."""
        earlier_runs = self.provenance.earlier_runs
        present = start.settings.get("training")
        began_at = earlier_runs[-1]["step"] if earlier_runs else None
        if present and began_at is not None and present["step"] != began_at:
            raise InputError(
                f"This run began from step {began_at} of {start.name}, which now holds step {present['step']}. "
                f"Put export-step-{began_at}, from beside it, back in its place."
            )

    def require_data_as_trained(self, chat: ChatFormat) -> None:
        """Refuse to take the run's own data where that is gone, or can no longer be split as it was."""
        path = self.provenance.data_flags.get("path")
        if not path:
            return
        if self.version1_run and self.version1_run.training_fingerprints(chat) is None:
            raise InputError(
                f"The data no longer reads as it did when {self.version1_run.folder.path} trained on it, and that run "
                "has no record of its rows. Restore the data if it has changed, or name other data."
            )
        if _is_missing_file(path):
            raise InputError(f"This model was trained on {path}, which is not here. Name the data with --data.path.")


def recall_history(source: ModelSource) -> TrainingHistory:
    """Return what a model has been trained on, for a data module's `history`."""
    return Origin.of_source(source).resolve(source.chat).history


def _is_missing_file(path: str) -> bool:
    """Return whether a path names a file that is not there. A hub id has a slash, and a file's bare name has none."""
    return "/" not in path and not any(Path().glob(path.partition(":")[0]))
