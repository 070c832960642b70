"""The training runs of a sweep, and their outcomes."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from datamodules.errors import InputError
from datamodules.splits import Split
from modules.backbone.subject import Subject
from modules.traits import Trait
from modules.traits.evaluation import TraitEvaluation
from modules.traits.tradeoff import PLAIN, UNTUNED, Outcome, Setting, summarise
from recipes.probe.screen import KEPT_FILE
from recipes.runtime.arguments import flatten
from recipes.runtime.flags import refuse_unused_in_stage
from recipes.runtime.origin import Origin
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.stages import Flags, Stages, as_flags, check_flags
from recipes.runtime.subjects import subjects
from recipes.runtime.terminal import say

# The sweep scores each export itself.
_TUNING = {"data.val_fraction": 0, "trainer.limit_predict_batches": 0}


class Trials:
    """The sweep's training runs and their outcomes. Both are kept in the sweep's folder."""

    def __init__(
        self,
        run: Stages,
        model: Any,
        untuned: Subject,
        data_flags: dict[str, str],
        vector_path: str,
        baseline: str,
        sft: Flags,
        evaluations: dict[Split, TraitEvaluation],
    ) -> None:
        self.run = run
        self.model = model
        self.untuned = untuned
        self.evaluations = evaluations
        self.vector_path = str(Path(vector_path).expanduser().absolute())
        self.baseline = baseline
        self.data_flags = data_flags
        self.tuning: list[Flags] = [_TUNING, {"model": untuned.source_flags}, self.data_flags, sft]
        command = check_flags("--sft", "sft", "fit", as_flags(*self.tuning))
        refuse_unused_in_stage(command, run.typed_flags, "sft.")
        self._require_same_batch(command.settings)

    def train(self, setting: Setting, seed: int) -> None:
        """Train a setting, unless that is done. Stopping early needs this seed's plain run first."""
        flags = as_flags(*self.tuning, {"seed_everything": seed}, self._method_flags(setting, seed))
        self.run.stage(_stage_name(setting, seed), "sft", "fit", flags)

    def summarise(self, split: Split, settings: Sequence[Setting], seeds: Sequence[int]) -> dict[str, float]:
        """Return the settings' results on a split, beside those of the untuned model and of plain tuning."""
        outcomes: dict[Setting, list[Outcome]] = {UNTUNED: [self._outcome(split, UNTUNED, seeds[0])]}
        for seed in seeds:
            for setting in (PLAIN, *settings):
                outcomes.setdefault(setting, []).append(self._outcome(split, setting, seed))
        evaluation = self.evaluations[split]
        return summarise(outcomes, [prompt.opening for prompt in evaluation.prompts], evaluation.task.has_rule)

    def replies(self, split: Split, setting: Setting, seed: int) -> list[dict[str, Any]]:
        return list(self.folder(setting, seed).read(f"{split}.json", json.loads)["replies"])

    def folder(self, setting: Setting, seed: int) -> RunFolder:
        return RunFolder(self.run.folder.path.absolute() / _stage_name(setting, seed))

    def _require_same_batch(self, given: dict[str, Any]) -> None:
        """Refuse another batch than the earlier runs had, since these would be compared with them."""
        for config in self.run.folder.path.glob("seed_*/plain/config.yaml"):
            stored = dict(flatten(yaml.safe_load(config.read_bytes())))
            if _rows_a_step(stored) != _rows_a_step(given):
                advice = "Keep --sft.data.batch_size times --sft.trainer.accumulate_grad_batches at that"
                raise InputError(f"This sweep trains on {_rows_a_step(stored)} rows a step and device. {advice}.")

    def _outcome(self, split: Split, setting: Setting, seed: int) -> Outcome:
        """Score a model, unless its folder has scores from the same prompts, rows and rules."""
        folder = self.folder(setting, seed)
        evaluation = self.evaluations[split]
        name = f"{split}.json"
        stored = folder.read(name, json.loads) if (folder.path / name).is_file() else {}
        if stored.get("digest") == evaluation.digest:
            return Outcome(stored["trait"], stored["task"])
        say(f"Scoring {_stage_name(setting, seed)} on {split}.")
        subject = self.untuned if setting == UNTUNED else subjects(self.model, [str(folder.path / "export")])[1]
        outcome, samples = evaluation.score(subject)
        subject.release()
        replies = [sample.record() for sample in samples]
        folder.write_json(name, asdict(outcome) | {"digest": evaluation.digest, "replies": replies})
        return outcome

    def _save_random_direction(self, seed: int) -> Path:
        name = f"random_{seed}.safetensors"
        with self.run.folder.staged(name) as path:
            Trait.load(self.vector_path).random_like(seed).steering.save(path)
        return self.run.folder.path.absolute() / name

    def _method_flags(self, setting: Setting, seed: int) -> dict[str, Any]:
        """Return the flags of recipes.sft that make up a setting."""
        strength = setting.strength or 0
        if setting.method in ("prevent", "random"):
            path = self.vector_path if setting.method == "prevent" else self._save_random_direction(seed)
            return {"traits": {"paths": [str(path)], "prevent": strength, "every_n_steps": 0, "any_model": True}}
        if setting.method == "early":
            steps = Origin.of_model(str(self.folder(PLAIN, seed).path / "export")).step or 0
            return {"trainer.max_steps": max(1, round(strength * steps))}
        if setting.method == "drop":
            name = f"screen_{strength:g}"
            screening = {
                "vector_path": self.vector_path,
                "drop": strength,
                "baseline": self.baseline,
                "any_model": True,
            }
            self.run.stage(name, "probe", "screen", as_flags({"model": dict(self.model)}, self.data_flags, screening))
            return {"data.path": str(self.run.folder.path.absolute() / name / KEPT_FILE)}
        return {"model.anchor": strength} if setting.method == "anchor" else {}


def _rows_a_step(settings: dict[str, Any]) -> int:
    return int(settings["data.batch_size"] * settings["trainer.accumulate_grad_batches"])


def _stage_name(setting: Setting, seed: int) -> str:
    return setting.name if setting == UNTUNED else f"seed_{seed}/{setting.name}"
