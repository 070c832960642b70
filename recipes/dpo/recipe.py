"""The subcommands of `python -m recipes.dpo`."""

from typing import ClassVar

from datamodules import InputError
from datamodules.dpo import DPODataModule
from modules.dpo import DPO
from modules.dpo.scoring import score_preferences
from recipes.dpo.flags import unused_flags
from recipes.dpo.report import plot_preferences, report_preferences
from recipes.runtime import Findings, Plot
from recipes.runtime.replying import ReplyingRecipe
from recipes.runtime.report.pairs import describe_pairs
from recipes.runtime.report.tuning import report_replies
from recipes.runtime.terminal import say


class DPORecipe(ReplyingRecipe):
    """Make a language model prefer the chosen reply of each pair, while keeping it near where it started."""

    module_type = DPO
    data_type = DPODataModule
    unused_flags = staticmethod(unused_flags)
    examples: ClassVar = {
        "fit": "--data.path pairs.jsonl --run_dir runs/first",
        "predict": '--model.name runs/first/export --prompt "Hello!"',
    }

    def prefers_cpu_bf16(self) -> bool:
        return True

    def after_instantiate_classes(self) -> None:
        if self.config.subcommand in ("validate", "test") and not self.checkpoint:
            raise InputError(
                "The implicit reward compares a model with the one that its run began from, which an export does not "
                "say. Score the run, with --run_dir RUN --ckpt_path last."
            )

    def introduce(self) -> None:
        super().introduce()
        if self.subcommand != "predict":
            say(describe_pairs(self.datamodule))
        if self.subcommand != "predict" and self.model.tuning == "full":
            say("The reference scores all pairs once, before the model loads.")

    def score(self) -> None:
        data = self.datamodule
        replies_to_validation = bool(data.replies) and not data.has_split("test") and not self.model.replies
        self.revalidate(missing="val" not in self.model.scored or replies_to_validation)
        super().score()

    def plot_training(self) -> list[Plot]:
        return plot_preferences(self.metrics)

    def findings(self) -> Findings:
        data = self.datamodule
        if self.subcommand == "predict":
            return report_replies(data.to_predict, self.predictions)
        scores = {}
        for split, scored in self.model.scored.items():
            pairs = data.pairs[split][: len(scored.lengths)]
            scores[split] = score_preferences(self.model.objective, scored, pairs, data.examples["train"])
            scores[split] |= self.model.replies[split].metrics() if split in self.model.replies else {}
        return report_preferences(self.model, scores, data)
