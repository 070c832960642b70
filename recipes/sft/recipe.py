"""The subcommands of `python -m recipes.sft`."""

from typing import ClassVar

from datamodules.sft import SFTDataModule
from modules.sft import SFT
from recipes.runtime import Findings
from recipes.runtime.replying import ReplyingRecipe
from recipes.runtime.report.tuning import LOSSES_FILE, describe_data, list_losses, report_replies, report_tuning
from recipes.runtime.terminal import say
from recipes.sft.flags import unused_flags

SAMPLES = 4


class SFTRecipe(ReplyingRecipe):
    """Fine-tune a language model on the replies in your data, whole or through an adapter."""

    module_type: ClassVar[type[SFT]] = SFT
    data_type: ClassVar[type[SFTDataModule]] = SFTDataModule
    unused_flags = staticmethod(unused_flags)
    examples: ClassVar = {
        "fit": "--data.path chats.jsonl --run_dir runs/first",
        "predict": '--model.name runs/first/export --prompt "Hello!"',
    }
    defaults: ClassVar = {"num_sanity_val_steps": -1}  # gives val/loss_start, the control for val/loss

    def introduce(self) -> None:
        super().introduce()
        if self.subcommand != "predict":
            say(describe_data(self.datamodule))

    def score(self) -> None:
        self.revalidate(missing="val" not in self.model.example_losses)
        super().score()
        self.datamodule.to_predict = self.datamodule.pick_samples(SAMPLES)
        if self.datamodule.to_predict and self.trainer.limit_predict_batches:
            self.run_stage("predict")

    def findings(self) -> Findings:
        if self.subcommand == "predict":
            return report_replies(self.datamodule.to_predict, self.predictions)
        if losses := list(list_losses(self.datamodule, self.model.example_losses)):
            self.folder.write_rows(LOSSES_FILE, losses)
        return report_tuning(self.datamodule, self.latest_figures(), self.predictions)
