"""The subcommands of `python -m recipes.plansformer`."""

from collections.abc import Callable
from typing import ClassVar

from datamodules.planning.datamodule import PlanDataModule
from modules.plansformer import Attempt, Plansformer, score_attempts
from modules.probing import probe_layers
from recipes.plansformer.flags import unused_flags
from recipes.plansformer.problems import data, save_plans, solve
from recipes.plansformer.report import describe_training, report_attempts, report_plans
from recipes.plansformer.study import study
from recipes.runtime import Findings, RecipeCLI
from recipes.runtime.report.tuning import report_tuning
from recipes.runtime.terminal import say


class PlansformerRecipe(RecipeCLI):
    """Teach a language model to write plans, and see what it knows of their world."""

    module_type = Plansformer
    data_type = PlanDataModule
    unused_flags = staticmethod(unused_flags)
    examples: ClassVar = {"fit": "--run_dir runs/first", "solve": "--data.source pddl --data.path problems"}
    monitor_defaults: ClassVar = RecipeCLI.monitor_defaults | {"probes.every_n_steps": 1000}

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return super().functions() | {function.__name__: function for function in (solve, data, study)}

    def before_instantiate_classes(self) -> None:
        if self.settings.data.state_cot is not None:
            self.settings.model.state_cot = self.settings.data.state_cot

    def after_instantiate_classes(self) -> None:
        self.datamodule.curriculum.state_cot = self.model.state_cot
        self.test_probes: dict[str, float] = {}

    def describe(self) -> str:
        model = self.model
        plans = self.datamodule.curriculum.plans
        trained = f", trained on {plans} plans" if self.subcommand == "fit" else ""
        return (
            f"Model: {self.checkpoint or model.hparams['name']}{trained}, with{'' if model.state_cot else 'out'} "
            f"State-CoT. Data: {self.datamodule.describe()}. Precision: {self.trainer.precision}."
        )

    def introduce(self) -> None:
        super().introduce()
        self.census = self.datamodule.curriculum.census() if self.subcommand == "fit" else {}
        if self.census:
            say(describe_training(self.datamodule, self.census))

    def run_stage(self, stage: str) -> None:
        super().run_stage(stage)
        probes = self.monitors.probes
        if stage != "test" or not probes.enabled:
            return
        for part, probe_set in self.datamodule.test_probe_sets().items():
            self.trainer.strategy.model_to_device()  # Lightning has moved it to the host
            survey = probe_layers(self.model, probe_set, probes.layers, batch_size=probes.batch_size, **probes.settings)
            prefix = "test" if part == "test" else "test/ood"
            self.test_probes |= {f"{prefix}/{key}": value for key, value in survey.results.items()}

    def findings(self) -> Findings:
        data = self.datamodule
        if self.subcommand == "predict":
            written = zip(data.tests, self.predictions, strict=False)
            attempts = [Attempt(part, problem, reply) for (part, problem), reply in written]
            save_plans(self.folder, {attempt.problem.name: attempt.steps for attempt in attempts})
            return report_plans(attempts)
        if not self.model.examined:
            return report_tuning(data, self.latest_figures(), [])
        examined = zip(data.tests, data.situations, self.model.examined, strict=False)
        attempts = [
            Attempt(part, problem, reply, scores[: len(point.valid)], scores[len(point.valid) :][: len(point.invalid)])
            for (part, problem), point, (reply, scores) in examined
        ]
        return report_attempts(attempts, score_attempts(attempts, data.curriculum) | self.test_probes | self.census)
