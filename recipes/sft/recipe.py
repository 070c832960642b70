"""The subcommands of `python -m recipes.sft`."""

from typing import Any, ClassVar

from lightning.pytorch.cli import LightningArgumentParser

from datamodules import InputError
from datamodules.sft import SFTDataModule
from datamodules.text import Conversation
from modules.sft import SFT
from recipes.runtime import Findings, RecipeCLI
from recipes.runtime.flags import read_texts
from recipes.runtime.report.tuning import describe_data, report_replies, report_tuning
from recipes.runtime.terminal import say

SAMPLES = 4


class SFTRecipe(RecipeCLI):
    """Fine-tune a language model on the replies in your data, whole or through an adapter."""

    module_type: ClassVar[type[SFT]] = SFT
    data_type: ClassVar[type[SFTDataModule]] = SFTDataModule
    defaults: ClassVar = {"num_sanity_val_steps": -1}  # gives val/loss_start, the control for val/loss

    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> LightningArgumentParser:
        parser = super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        if subcommand == "predict":
            parser.add_argument("--prompt", type=str, nargs="+", help="A user's message to reply to, or several.")
            parser.add_argument("--system", type=str, help="A system message to put before each.")
        return parser

    def before_predict(self) -> None:
        prompts, system = read_texts(self.settings.prompt), self.settings.system
        if not all(prompt.strip() for prompt in prompts) or (system and not prompts):
            raise InputError("Give --prompt some text to reply to.")
        opening = [{"role": "system", "content": system}] if system else []
        asked = [Conversation("--prompt", [*opening, {"role": "user", "content": text}], ()) for text in prompts]
        self.datamodule.to_predict = asked or None

    def describe(self) -> str:
        return self.describe_setting("--prompt" if self.settings.get("prompt") else self.datamodule.describe())

    def introduce(self) -> None:
        super().introduce()
        if self.subcommand != "predict":
            say(self.describe_data())

    def describe_data(self) -> str:
        return describe_data(self.datamodule)

    def score(self) -> None:
        super().score()
        self.datamodule.to_predict = self.datamodule.pick_samples(SAMPLES)
        if self.datamodule.to_predict and self.trainer.limit_predict_batches:
            self.run_stage("predict")

    def findings(self) -> Findings:
        if self.subcommand == "predict":
            return report_replies(self.datamodule.to_predict, self.predictions)
        return report_tuning(self.datamodule, self.latest_figures(), self.predictions)
