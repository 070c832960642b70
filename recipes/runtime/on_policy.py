"""What the recipes that learn from a reward do for `fit`, `validate`, `test` and `predict`."""

from typing import ClassVar

from lightning.pytorch.cli import LightningArgumentParser

from modules.rl.scoring import score_held_out
from recipes.runtime.replying import ReplyingRecipe
from recipes.runtime.report import Findings, Plot
from recipes.runtime.report.policy import describe_prompts, plot_rounds, report_policy
from recipes.runtime.report.tuning import report_replies
from recipes.runtime.terminal import say


class OnPolicyRecipe(ReplyingRecipe):
    """The base of the recipes whose module samples its own replies, and learns from their rewards."""

    own_series: ClassVar[dict[str, str]]  # the titles of the algorithm's own metrics, by key
    examples: ClassVar = {
        "fit": "--data.path prompts.jsonl --model.reward rewards.py:score --run_dir runs/first",
        "predict": '--model.name runs/first/export --prompt "Hello!"',
    }

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.set_defaults({"checkpoint.every_n_steps": 16})

    def after_instantiate_classes(self) -> None:
        if self.config.subcommand != "predict":
            _ = self.model.rewards  # a mistake in it shows before any weights load

    def describe(self) -> str:
        description = super().describe()
        if self.subcommand == "predict":
            return description
        reward = self.model.hparams["reward"]
        description += f" Reward: {reward if isinstance(reward, str) else ', '.join(reward)}."
        if self.subcommand != "fit" and not self.checkpoint:
            description += " The model is its own reference, so gain and KL are 0. Score a run with --ckpt_path last."
        return description

    def introduce(self) -> None:
        super().introduce()
        if self.subcommand != "predict":
            say(describe_prompts(self.datamodule))

    def score(self) -> None:
        self.revalidate(missing="val" not in self.model.held_out)
        super().score()

    def plot_training(self) -> list[Plot]:
        return [plot_rounds(self.metrics, self.own_series)]

    def findings(self) -> Findings:
        if self.subcommand == "predict":
            return report_replies(self.datamodule.to_predict, self.predictions)
        scores = {split: score_held_out(held_out) for split, held_out in self.model.held_out.items()}
        return report_policy(self.model.held_out, scores, self.datamodule, self.model.rewards.weights)
