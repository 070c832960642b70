"""The subcommands of `python -m recipes.costom`."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import ClassVar

from lightning.pytorch.cli import LightningArgumentParser

from datamodules import InputError
from datamodules.tom import Question, Scene, ToMDataModule
from datamodules.tom.typed import describe_dialogue, parse_dialogue
from modules.costom import CoSToM
from modules.costom.answering import spell_out_choices
from modules.costom.bridge import UNTRAINED
from recipes.costom.flags import unused_flags
from recipes.costom.report import report_answers, report_scorecard
from recipes.costom.speak import chat, describe_dialogues, generate
from recipes.costom.speech_report import add_speech
from recipes.costom.study import study
from recipes.costom.trace import trace
from recipes.runtime import Findings, Plot, RecipeCLI
from recipes.runtime.flags import read_choices
from recipes.runtime.report import plot_series
from recipes.runtime.terminal import say

BF16_PARAMETERS = 10**8  # on a CPU, a model this large trains about half as fast again in bf16


class CoSToMRecipe(RecipeCLI):
    """Teach an encoder, through a frozen decoder, to lay out what speakers believe, want and intend."""

    module_type = CoSToM
    data_type = ToMDataModule
    unused_flags = staticmethod(unused_flags)
    examples: ClassVar = {
        "fit": "--run_dir runs/first",
        "generate": "--model.name runs/first/export",
        "chat": "--model.name runs/first/export",
    }
    monitor_defaults: ClassVar = {
        "curvature.every_n_steps": 500,
        "curvature.batches": 1,
        "curvature.batch_size": 1,
        "curvature.top": 1,
        "curvature.smallest": False,
        "curvature.tolerance": 0.05,
        "probes.every_n_steps": 500,
    }

    loss_title = "Loss per answer token"
    _choices: Sequence[str] = ()  # of `predict`

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return super().functions() | {"trace": trace, "generate": generate, "chat": chat, "study": study}

    def add_subcommand_arguments(self, parser: LightningArgumentParser, subcommand: str) -> None:
        if subcommand == "predict":
            parser.add_argument("--dialogue", type=str, help='Turns, one to a line or in a row: "Ana: Hi. Bo: Hello."')
            parser.add_argument("--question", type=str, help="What to ask about the dialogue.")
            parser.add_argument(
                "--choices", type=str, nargs="+", help="Answers to pick from. Without them, it writes one."
            )

    def prefers_cpu_bf16(self) -> bool:
        return bool(self.model.source.count_parameters()[0] >= BF16_PARAMETERS)

    def before_fit(self) -> None:
        self.datamodule.teach(self.model.loss_weights.loss_inputs)

    def before_predict(self) -> None:
        dialogue = self.settings.dialogue
        question = self.settings.question
        choices = self.settings.choices
        if not (dialogue or question or choices):
            return
        turns = parse_dialogue(dialogue or "")
        if not (turns and question and question.strip()):
            raise InputError("To ask about a dialogue, pass both --dialogue and --question.")
        say(describe_dialogue(turns))
        self._choices = read_choices(choices)
        self.datamodule.to_predict = [Scene("1", turns, (Question(question.strip()),), "--dialogue")]

    def run_stage(self, stage: str) -> None:
        """Run a stage. Given --choices, the bridge first writes an answer, and then chooses how it should end."""
        super().run_stage(stage)
        if stage != "predict" or not self._choices:
            return
        [written] = self.predictions
        spelled_out = spell_out_choices(self._choices, written.answer)
        asked = replace(written.question, choices=tuple(spelled_out))
        self.datamodule.to_predict = [replace(written.scene, questions=(asked,))]
        super().run_stage(stage)
        self.predictions = [replace(chosen, answer=spelled_out[chosen.answer]) for chosen in self.predictions]

    def plot_training(self) -> list[Plot]:
        """Plot the loss on the answers, which is all that validation takes."""
        has_further_terms = any(astuple(self.model.loss_weights))
        training = "train/answer_loss" if has_further_terms else "train/loss"
        return [plot_series(self.loss_title, self.metrics.several(training, "val/loss"))]

    def describe(self) -> str:
        model = self.model
        data = self.datamodule
        source = describe_dialogues(data)
        untrained = self.subcommand != "fit" and not (
            model.source.adapter or self.checkpoint or model.method in UNTRAINED
        )
        return (
            f"{model.method.replace('costom', 'CoSToM')} on {model.hparams['name']}, "
            f"read at layer {model.read_layer} and written at {model.write_layer}. "
            f"Data: {'--dialogue' if data.to_predict else source}. Precision: {self.trainer.precision}."
            + (" This bridge is untrained: pass a run's export to --model.name." if untrained else "")
        )

    def findings(self) -> Findings | None:
        if self.subcommand == "predict":
            return report_answers(self.predictions)
        split, name = ("val", "Validation") if self.subcommand == "validate" else ("test", "Test")
        title = f"{name} accuracy{' on synthetic dialogues' if self.datamodule.source == 'builtin' else ''}"
        if not self.model.scorecard:
            return None
        findings = report_scorecard(title, self.model.scorecard, split)
        return add_speech(findings, self.model.speech_card, split) if self.model.speech_card else findings
