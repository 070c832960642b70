"""The subcommands of `python -m recipes.ppo`."""

from typing import ClassVar

from lightning.pytorch.cli import LightningArgumentParser

from datamodules.ppo import PromptDataModule
from modules.ppo import PPO
from recipes.ppo.report import describe_prompts, plot_rounds, report_policy
from recipes.runtime import Findings, Plot, RecipeCLI
from recipes.sft import SFTRecipe


class PPORecipe(SFTRecipe):
    """Raise the reward of a language model's replies, while keeping it near where it started."""

    module_type = PPO
    data_type = PromptDataModule
    defaults: ClassVar = {}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.set_defaults({"checkpoint.every_n_steps": 16})

    def after_instantiate_classes(self) -> None:
        if self.config.subcommand != "predict":
            _ = self.model.reward  # a mistake in it shows before any weights load

    def describe(self) -> str:
        if self.subcommand == "predict":
            return super().describe()
        alone = self.subcommand != "fit" and not self.checkpoint
        note = " The model is its own reference, so gain and KL are 0. Score a run with --ckpt_path last."
        return f"{super().describe()} Reward: {self.model.hparams['reward']}.{note * alone}"

    def describe_data(self) -> str:
        return describe_prompts(self.datamodule)

    def score(self) -> None:
        self.revalidate(missing="val" not in self.model.held_out)
        RecipeCLI.score(self)

    def plot_training(self) -> list[Plot]:
        return [plot_rounds(self.metrics)]

    def findings(self) -> Findings:
        if self.subcommand == "predict":
            return super().findings()
        return report_policy(self.model.held_out, self.datamodule)
