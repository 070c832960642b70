"""The training runs of a sweep, and their outcomes."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from datamodules.splits import Split
from modules.backbone.subject import Subject
from modules.traits.examination import Examination
from modules.traits.tradeoff import PLAIN, UNTUNED, Outcome, Setting, weigh
from recipes.probe.screen import KEPT_FILE
from recipes.runtime.flags import refuse_unused_in_stage
from recipes.runtime.origin import Origin
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.stages import Flags, Stages, as_flags, check_flags
from recipes.runtime.subjects import subjects
from recipes.runtime.terminal import say

RANDOM_FILE = "random.safetensors"
# The sweep scores each export itself.
_TUNING = {"data.val_fraction": 0, "trainer.limit_predict_batches": 0}


class Trials:
    """The sweep's training runs and their outcomes. Each is made when it is first needed, and kept in its folder."""

    def __init__(
        self,
        run: Stages,
        model: Any,
        untuned: Subject,
        data_flags: dict[str, str],
        vector_path: str,
        sft: Flags,
        exams: dict[Split, Examination],
    ) -> None:
        self.run = run
        self.model = model
        self.untuned = untuned
        self.exams = exams
        self.vector_path = str(Path(vector_path).expanduser().absolute())
        self.data_flags = data_flags
        self.tuning: list[Flags] = [_TUNING, {"model": untuned.source_flags}, self.data_flags, sft]
        refuse_unused_in_stage(check_flags("--sft", "sft", "fit", as_flags(*self.tuning)), run.typed_flags, "sft.")

    def weigh(self, split: Split, settings: Sequence[Setting], seeds: Sequence[int]) -> dict[str, float]:
        """Return the settings' results on a split, beside those of the untuned model and of plain tuning."""
        outcomes: dict[Setting, list[Outcome]] = {UNTUNED: [self._outcome(split, UNTUNED, seeds[0])]}
        for seed in seeds:
            for setting in (PLAIN, *settings):
                outcomes.setdefault(setting, []).append(self._outcome(split, setting, seed))
        exam = self.exams[split]
        return weigh(outcomes, [prompt.opening for prompt in exam.prompts], exam.task.has_rule)

    def replies(self, split: Split, setting: Setting, seed: int) -> list[dict[str, Any]]:
        return list(self.folder(setting, seed).read(f"{split}.json", json.loads)["replies"])

    def folder(self, setting: Setting, seed: int) -> RunFolder:
        return RunFolder(self.run.folder.path.absolute() / _stage_name(setting, seed))

    def _outcome(self, split: Split, setting: Setting, seed: int) -> Outcome:
        folder = self.folder(setting, seed)
        if setting != UNTUNED and split == "val":
            flags = as_flags(*self.tuning, {"seed_everything": seed}, self._method_flags(setting, seed))
            self.run.stage(_stage_name(setting, seed), "sft", "fit", flags)
        if not (folder.path / f"{split}.json").is_file():
            say(f"Scoring {_stage_name(setting, seed)} on {split}.")
            subject = self.untuned if setting == UNTUNED else subjects(self.model, [str(folder.path / "export")])[1]
            outcome, samples = self.exams[split].take(subject)
            subject.release()
            folder.write_json(f"{split}.json", asdict(outcome) | {"replies": [sample.record() for sample in samples]})
        stored = folder.read(f"{split}.json", json.loads)
        return Outcome(stored["trait"], stored["task"])

    def _method_flags(self, setting: Setting, seed: int) -> dict[str, Any]:
        """Return the flags of recipes.sft that make up a setting."""
        strength = setting.strength or 0
        if setting.method in ("prevent", "random"):
            path = self.vector_path if setting.method == "prevent" else self.run.folder.path.absolute() / RANDOM_FILE
            return {"traits": {"paths": [str(path)], "prevent": strength, "every_n_steps": 0, "any_model": True}}
        if setting.method == "early":
            steps = Origin.of_model(str(self.folder(PLAIN, seed).path / "export")).step or 0
            return {"trainer.max_steps": max(1, round(strength * steps))}
        if setting.method == "drop":
            name = f"screen_{strength:g}"
            screening = {"vector_path": self.vector_path, "drop": strength, "any_model": True}
            self.run.stage(name, "probe", "screen", as_flags({"model": dict(self.model)}, self.data_flags, screening))
            return {"data.path": str(self.run.folder.path.absolute() / name / KEPT_FILE)}
        return {"model.anchor": strength} if setting.method == "anchor" else {}


def _stage_name(setting: Setting, seed: int) -> str:
    return setting.name if setting == UNTUNED else f"seed_{seed}/{setting.name}"
