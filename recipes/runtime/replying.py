"""What the recipes share whose `predict` replies to prompts."""

from lightning.pytorch.cli import LightningArgumentParser

from recipes.runtime.cli import RecipeCLI
from recipes.runtime.typed_prompts import add_prompt_arguments, typed_prompts


class ReplyingRecipe(RecipeCLI):
    """A recipe whose `predict` takes `--prompt` in place of a file."""

    def add_subcommand_arguments(self, parser: LightningArgumentParser, subcommand: str) -> None:
        if subcommand == "predict":
            add_prompt_arguments(parser)

    def before_predict(self) -> None:
        self.datamodule.to_predict = typed_prompts(self.settings)

    def describe(self) -> str:
        return self.describe_setting("--prompt" if self.settings.get("prompt") else self.datamodule.describe())
