"""The subcommands of `python -m recipes.plansformer`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, cast

from lightning.pytorch.cli import LightningArgumentParser

from datamodules.errors import InputError, require_at_least
from datamodules.planning.datamodule import PlanDataModule
from datamodules.planning.domain_changes import describe_domain_change
from datamodules.planning.generators import GENERATORS, builtin_domain
from datamodules.planning.problem import Domain, Plan
from datamodules.planning.reading import read_domain
from datamodules.records import Files
from modules.plansformer import Attempt, Plansformer, score_attempts
from modules.plansformer.scratch import SCRATCH, new_words
from modules.probing import probe_layers
from recipes.plansformer.flags import NOTATION, unused_flags
from recipes.plansformer.problems import data, save_plan, solve
from recipes.plansformer.report import describe_training, report_attempts, report_plans
from recipes.plansformer.shorten import shorten
from recipes.plansformer.study import study
from recipes.runtime import Findings, RecipeCLI
from recipes.runtime.report.tuning import report_tuning
from recipes.runtime.terminal import say

DEFAULT_SAMPLES = 8


class PlansformerRecipe(RecipeCLI):
    """Teach a language model to write plans, and see what it knows of their world."""

    module_type = Plansformer
    data_type = PlanDataModule
    unused_flags = staticmethod(unused_flags)
    examples: ClassVar = {
        "fit": "--run_dir runs/first",
        "solve": "--data.source pddl --data.path problems",
        "shorten": "--model.name runs/first/export",
    }
    monitor_defaults: ClassVar = RecipeCLI.monitor_defaults | {"probes.every_n_steps": 1000}

    @classmethod
    def functions(cls) -> dict[str, Callable[..., None]]:
        return super().functions() | {function.__name__: function for function in (solve, data, shorten, study)}

    def add_subcommand_arguments(self, parser: LightningArgumentParser, subcommand: str) -> None:
        if subcommand in ("test", "predict"):
            parser.add_argument(
                "--samples",
                type=int,
                default=DEFAULT_SAMPLES,
                help="The most plans to write for a problem: a greedy one, and if that is not valid, samples.",
            )

    def before_instantiate_classes(self) -> None:
        self.samples: int = self.settings.get("samples", 1)
        require_at_least(1, "", samples=self.samples)
        for name in NOTATION:
            if self.settings.data[name] is not None:
                self.settings.model[name] = self.settings.data[name]
        if self.subcommand == "fit" and not self.settings.ckpt_path:
            self._give_a_new_model_its_words()

    def _give_a_new_model_its_words(self) -> None:
        """Have a model from scratch take a user's domain in whole words, which shortens its text severalfold."""
        model = self.settings.model
        data = self.settings.data
        if SCRATCH.fullmatch(model.name) and model.words is None and data.source == "pddl" and data.path:
            model.words = new_words(read_domain(Files(), Path(data.path).expanduser(), data.max_nesting))

    def after_instantiate_classes(self) -> None:
        self.datamodule.curriculum.state_cot = self.model.state_cot
        self.datamodule.curriculum.canonical_names = self.model.canonical_names
        if self.subcommand == "fit" and self.settings.data.source == "pddl":
            self._record_held_out_sizes()
        self.test_probes: dict[str, float] = {}
        self.attempts: list[Attempt] = []

    def _record_held_out_sizes(self) -> None:
        """Store the sizes that a folder holds out by default, so that a later test on it scores them apart too."""
        curriculum = self.datamodule.curriculum
        if not (curriculum.sizes or curriculum.ood_sizes):
            held_out = curriculum.fitting_sets.get("ood", ())
            self.settings.data.ood_sizes = sorted(set(map(curriculum.size, held_out))) or None

    def _warn_of_unknown_domain(self) -> None:
        """Say before the long work if the model has not learned this domain as it is declared here."""
        provenance = self._origin.provenance
        if SCRATCH.fullmatch(self.model.hparams["name"]) and not self.checkpoint:
            say("This model has random weights. For a trained one, pass the export of a `fit` as --model.name.")
        if provenance.recipe != "plansformer":
            return
        trained = self._read_trained_domain(provenance.data_flags)
        if trained is None:
            return
        given = self.datamodule.curriculum.domain
        if change := describe_domain_change(trained, given, canonical_names=self.model.canonical_names):
            say(f"The model was trained on another domain than this, and will hardly plan in it: {change}.")

    def _read_trained_domain(self, data_flags: dict[str, Any]) -> Domain | None:
        """Return the domain of the model's training, or None if its folder no longer has it."""
        if data_flags.get("source") in GENERATORS:
            return builtin_domain(data_flags["source"])
        path = Path(data_flags.get("path") or "").expanduser()
        if not path.is_absolute():  # a published export keeps only the folder's name
            return None
        try:
            return read_domain(Files(), path, self.settings.data.max_nesting)
        except InputError:
            return None

    def describe(self) -> str:
        model = self.model
        plans = self.datamodule.curriculum.plans
        trained = f", trained on {plans} plans" if self.subcommand == "fit" else ""
        notes = {False: "without State-CoT", True: "with State-CoT", "short": "with short State-CoT"}[model.state_cot]
        names = ", under canonical names" if model.canonical_names else ""
        return (
            f"Model: {self.checkpoint or model.hparams['name']}{trained}, {notes}{names}. "
            f"Data: {self.datamodule.describe()}. Precision: {self.trainer.precision}."
        )

    def introduce(self) -> None:
        super().introduce()
        if self.subcommand in ("test", "predict"):
            self._warn_of_unknown_domain()
        self.census = self.datamodule.curriculum.census() if self.subcommand == "fit" else {}
        if self.census:
            say(describe_training(self.datamodule, self.census))

    def run_stage(self, stage: str) -> None:
        super().run_stage(stage)
        if stage == "predict":
            written = zip(self.datamodule.tests, self.predictions, strict=False)
            self.attempts = [Attempt(part, problem, reply) for (part, problem), reply in written]
            self._sample_for_failures()
        elif stage == "test":
            self.attempts = self._examined_attempts()
            self._sample_for_failures()
            self._probe_test_problems()

    def _examined_attempts(self) -> list[Attempt]:
        examined = zip(self.datamodule.tests, self.datamodule.situations, self.model.examined, strict=False)
        return [
            Attempt(part, problem, reply, scores[: len(point.valid)], scores[len(point.valid) :][: len(point.invalid)])
            for (part, problem), point, (reply, scores) in examined
        ]

    def _sample_for_failures(self) -> None:
        """Give each attempt whose greedy plan is not valid the rest of its `--samples`."""
        places = [place for place, attempt in enumerate(self.attempts) if attempt.outcome != "valid"]
        count = self.samples - 1
        if not (places and count):
            return
        say(f"Sampling {count} more plans for each of the {len(places)} problems whose greedy plan is not valid.")
        self.datamodule.ask_for_samples(places, count)
        self.trainer.limit_predict_batches = 1.0  # a limit has already chosen the problems
        super().run_stage("predict")
        for number, reply in enumerate(self.predictions):
            attempt = self.attempts[places[number // count]]
            attempt.samples.append(Attempt(attempt.part, attempt.problem, reply))

    def _probe_test_problems(self) -> None:
        probes = self.monitors.probes
        if not probes.enabled:
            return
        for part, probe_set in self.datamodule.test_probe_sets().items():
            self.trainer.strategy.model_to_device()  # Lightning has moved it to the host
            survey = probe_layers(self.model, probe_set, probes.layers, batch_size=probes.batch_size, **probes.settings)
            prefix = "test" if part == "test" else "test/ood"
            self.test_probes |= {f"{prefix}/{key}": value for key, value in survey.results.items()}

    def findings(self) -> Findings:
        if self.subcommand == "predict":
            self._save_valid_plans()
            return report_plans(self.attempts, self.samples)
        if not self.attempts:
            return report_tuning(self.datamodule, self.latest_figures(), [])
        scores = score_attempts(self.attempts, self.datamodule.curriculum, self.samples)
        return report_attempts(self.attempts, scores | self.test_probes | self.census)

    def _save_valid_plans(self) -> None:
        """Write each problem's best plan, and list the problems that have no valid one."""
        failures = {}
        for attempt in self.attempts:
            if best := attempt.best:
                save_plan(self.folder, attempt.problem, cast(Plan, best.steps))
            else:
                failures[attempt.problem.name] = attempt.fault
        if failures:
            self.folder.write_json("failures.json", failures)
            say(f"{len(failures)} problems have no valid plan. They are in {self.folder.path / 'failures.json'}.")
