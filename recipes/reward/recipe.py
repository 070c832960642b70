"""The subcommands of `python -m recipes.reward`."""

from typing import ClassVar

from datamodules import InputError
from datamodules.reward import PreferenceDataModule
from modules.reward import RewardModel, score_pairs
from recipes.reward.flags import unused_flags
from recipes.reward.report import report_rewards
from recipes.runtime import Findings, RecipeCLI
from recipes.runtime.report.pairs import describe_pairs, report_pairs
from recipes.runtime.terminal import say


class RewardRecipe(RecipeCLI):
    """Learn a reward from pairs of replies, one of them preferred."""

    module_type = RewardModel
    data_type = PreferenceDataModule
    unused_flags = staticmethod(unused_flags)
    examples: ClassVar = {"fit": "--data.path pairs.jsonl --run_dir runs/first"}
    loss_title = "Loss per pair"

    def after_instantiate_classes(self) -> None:
        source = self.model.source
        if self.config.subcommand != "fit" and not (
            self.checkpoint or source.has_head or source.settings.get("recipe") == self.recipe
        ):
            raise InputError(f"{source.name} has no trained reward head. Pass a reward model's export to --model.name.")

    def describe(self) -> str:
        return self.describe_setting(self.datamodule.describe())

    def introduce(self) -> None:
        super().introduce()
        if self.subcommand != "predict":
            say(describe_pairs(self.datamodule))

    def score(self) -> None:
        self.revalidate(missing="val" not in self.model.scored)
        super().score()

    def findings(self) -> Findings:
        if self.subcommand == "predict":
            return report_rewards(self.datamodule.to_predict, self.predictions)
        data = self.datamodule
        scores = {}
        for split, rewards in self.model.scored.items():
            scores[split] = score_pairs(rewards, data.pairs[split][: len(rewards)], data.examples["train"])
            scores[split]["loss"] = self.model.loss_of(rewards).mean.item()
        return report_pairs(self.model.scored, scores, data, {"accuracy": "reward model"})
