"""What every recipe does for `fit`, `validate`, `test` and `predict`, each into a run folder."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import yaml
from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from callbacks import StepStatistics
from datamodules.errors import InputError
from modules.backbone.placement import uses_gpu
from modules.ranks import gather_in_order
from recipes.runtime.checkpoints import Checkpoints, Terminated, open_checkpoint
from recipes.runtime.command_line import CommandLine
from recipes.runtime.configuration import resolve_settings
from recipes.runtime.footprint import memory_warning
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.monitors import Monitors
from recipes.runtime.origin import Origin
from recipes.runtime.precision import settle_default_precision
from recipes.runtime.probe_once import probe_once, with_probes
from recipes.runtime.provenance import Provenance
from recipes.runtime.publishing import describe_export, keep_earlier_export
from recipes.runtime.redrawing import LiveReport
from recipes.runtime.report import Findings, Plot, Table, plot_series
from recipes.runtime.report.held_out import count_seen, describe_seen
from recipes.runtime.report.mixture import count_mixed, describe_mixture
from recipes.runtime.resuming import ResumeNotice, describe_resume, describe_safe_weights, require_same_data
from recipes.runtime.run_folder import NAMED_CHECKPOINTS
from recipes.runtime.runs import Run
from recipes.runtime.scaling import keep_global_batch
from recipes.runtime.terminal import progress, say
from recipes.runtime.trainer import trainer_arguments
from recipes.runtime.zero import ZeRO


class RecipeCLI(CommandLine, ABC):
    """A recipe names its module and data module, and says what a run has found."""

    loss_title: ClassVar[str] = "Loss per token"

    def __init__(self, arguments: list[str]) -> None:
        self.predictions: list[Any] = []
        self.probed: dict[str, float] = {}  # by `validate` and `test`
        super().__init__(arguments)

    @abstractmethod
    def describe(self) -> str:
        """Return a sentence or two on what is being run."""

    @abstractmethod
    def findings(self) -> Findings | None:
        """Return what was scored or predicted, if anything."""

    def describe_setting(self, data: str) -> str:
        """Return the usual text for `describe`: the model, the data as described by the caller, and the precision."""
        name = self.model.hparams["name"]
        subject = f"Model: {self.checkpoint or name}"
        if self.subcommand == "fit":
            tuning = {"lora": "LoRA", "qlora": "QLoRA", "full": "Full tuning"}[self.model.tuning]
            subject = f"{tuning} on {name}"
        return f"{subject}. Data: {data}. Precision: {self.trainer.precision}."

    def prefers_cpu_bf16(self) -> bool:
        """Return what `--cpu_bf16` is when it is not given."""
        return False

    def introduce(self) -> None:
        """Print anything more that the user should know before the work begins. The data has been read by now."""

    def score(self) -> None:
        """Score the model once it is trained. By default this tests it, if there is a test split."""
        if self.datamodule.has_split("test"):
            self.run_stage("test")

    def revalidate(self, missing: bool) -> None:
        """Validate the exported weights, unless training has ended by doing so.

        Nothing is logged, since the best step's scores would join the curves as the last step's.
        """
        if self.trainer.limit_val_batches and (missing or self.saver.exports_best):
            loggers = self.trainer.loggers
            self.trainer.loggers = []
            self.run_stage("validate")
            self.trainer.loggers = loggers

    def plot_training(self) -> list[Plot]:
        return [plot_series(self.loss_title, self.metrics.several("train/loss", "val/loss"))]

    def run_stage(self, stage: str) -> None:
        options = {"fit": {}, "predict": {"return_predictions": True}}.get(stage, {"verbose": False})
        run = getattr(self.trainer, stage)
        outputs = run(self.model, datamodule=self.datamodule, ckpt_path=self.checkpoint, weights_only=True, **options)
        if stage == "predict":
            self.predictions = gather_in_order(outputs)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        self.metrics = MetricsLog(self.folder, self._stored.get("global_step", 0))
        self.saver = Checkpoints(self.folder, self.metrics, self.instantiated("checkpoint"))
        traits = self.instantiated("traits")
        self.monitors = Monitors(self.instantiated("curvature"), self.instantiated("probes"), traits.monitor())
        self._prevention = traits.prevention()
        given = self.instantiated("trainer")
        self._precision_given = given.precision is not None
        cpu_bf16 = self.settings.cpu_bf16
        if cpu_bf16 is None:
            cpu_bf16 = not (self._precision_given or uses_gpu(given.accelerator)) and self.prefers_cpu_bf16()
        arguments = trainer_arguments(given, cpu_bf16, self.metrics, self.saver)
        live_report = LiveReport(self.folder, f"glassfit: {self.recipe} fit", self._report_training)
        arguments["callbacks"] += [*self.monitors.instruments, StepStatistics(), live_report]
        if self._prevention:  # after the monitors, which measure the model without it
            arguments["callbacks"].append(self._prevention)
        if self._stored and self.config.subcommand == "fit":
            arguments["callbacks"].append(ResumeNotice(self._stored["global_step"]))
        for key in arguments.keys() & {"precision", "devices", "num_nodes"}:
            self.settings.trainer[key] = arguments[key]
        try:
            trainer = super().instantiate_trainer(**arguments | kwargs)
        except (TypeError, ValueError) as error:
            raise InputError(f"--trainer: {error}") from error
        # Only the first rank can tell: the others may start when it has begun to write.
        if trainer.is_global_zero and self.settings.ckpt_path not in NAMED_CHECKPOINTS:
            self.folder.require_empty()
        elif trainer.is_global_zero and self.config.subcommand == "fit":
            self.folder.claim()
        return trainer

    def fit(self, **kwargs: Any) -> None:
        try:
            self._run("fit")
            if self.saver.validation_owed:
                self.checkpoint = None
                self.run_stage("validate")
            self._export()
            self.score()
            self._finish()
        except Terminated:
            raise
        except Exception as error:
            if self.trainer.global_step and self.saver.saved_step == self.trainer.global_step:
                error.add_note(describe_safe_weights(self.recipe, self.folder, self.trainer.global_step))
            raise

    def _export(self) -> None:
        strategy = self.trainer.strategy
        best = self.saver.exports_best
        self.checkpoint = Path(strategy.broadcast(str(self.folder.checkpoint("best")))) if best else None
        state = open_checkpoint(self.checkpoint)["state_dict"] if self.checkpoint else None
        state = state or strategy.lightning_module_state_dict()  # all ranks take part
        if self.trainer.is_global_zero:
            step = self.saver.best_step if best else self.trainer.global_step
            self.saver.provenance.file_record(self.folder)
            with self.folder.staged("export") as path:
                self.model.export(path, state)
                describe_export(path, self.model.source, self.saver.provenance, step or 0)
                keep_earlier_export(self.folder, path)
        if best:
            self.monitors.refit(self.trainer, {"state_dict": state})
        if self.trainer.is_global_zero:
            self.monitors.save(self.folder)

    def validate(self, **kwargs: Any) -> None:
        self._run("validate")
        self.probed |= probe_once(self.monitors.probes, self.trainer, self.model, self.datamodule)
        self._finish()

    def test(self, **kwargs: Any) -> None:
        self._run("test")
        self.probed |= probe_once(self.monitors.probes, self.trainer, self.model, self.datamodule)
        self._finish()

    def predict(self, **kwargs: Any) -> None:
        self._run("predict")
        self._finish()

    def _run(self, stage: str) -> None:
        # These checks come before any file is written, so that a mistake leaves no folder behind and alters none.
        trainer = self.trainer
        data = self.datamodule
        if self._stored:
            self.model.check_checkpoint(self._stored, resuming=stage == "fit")
            self._origin.require_unchanged_start(self.model.source)
        provenance = self._recall(stage)
        data.history = provenance.history
        data.progress = progress
        data.setup(stage)
        if stage == "fit":
            if not data.has_split("val"):
                trainer.limit_val_batches = 0
            self.saver.check_options(trainer)
            self.monitors.check(self.model, data, self.arguments)
            if self._prevention:
                self._prevention.check(self.model)
            if self._stored:
                trainer.num_sanity_val_steps = 0
                keep_global_batch(trainer, data, self._stored["window"]["size"])
        elif stage != "predict" and getattr(data, "probe_path", None):
            self.monitors.check(self.model, data, self.arguments)
        if not self._precision_given:
            self.settings.trainer.precision = settle_default_precision(trainer, self.model.source)
        if isinstance(trainer.strategy, ZeRO):
            trainer.strategy.settle(trainer, data.batch_size)
        undo = self.folder.snapshot()
        settings = resolve_settings(self.settings, trainer, self.model, data)
        config = self.subcommand_parser(self.subcommand).dump(settings, skip_validation=True)
        if stage == "fit":
            self.saver.provenance = provenance.of_run(self.recipe, yaml.safe_load(config), data.training_fingerprints())
        self._begin(config)
        if self.settings.ckpt_path == "last":
            self.saver.saved_step = self._stored.get("global_step")
        try:
            self.run_stage(stage)
        except (InputError, MisconfigurationException, ValueError) as error:  # Lightning checks some flags this late
            if trainer.is_global_zero and trainer.global_step in (0, self._stored.get("global_step")):
                undo()
            if "`val_check_interval`" in str(error):
                raise InputError(f"--trainer: {str(error).strip().partition('. ')[0]}.") from error
            raise

    def _recall(self, stage: str) -> Provenance:
        """Return what the model has been trained on. For `fit`, that is what the run begins with."""
        if stage == "predict":
            return Provenance()
        if self._brought.same_data and not (stage == "fit" and self.checkpoint):
            self._origin.require_data_as_trained(self.model.chat)
        origin = self._origin if self.checkpoint else Origin.of_source(self.model.source)
        if stage != "fit":
            return origin.resolve(self.model.chat)
        if self.checkpoint:
            return origin.resumed(self.model.chat, self.model.source, self.settings.ckpt_path in NAMED_CHECKPOINTS)
        return origin.continued(self.model.chat)

    @rank_zero_only
    def _begin(self, config: str) -> None:
        trainer = self.trainer
        data = self.datamodule
        self.folder.require_same_run(config)
        if self.subcommand == "fit" and self._stored:
            require_same_data(self._stored, data)
        resumes = self.subcommand == "fit" and self.settings.ckpt_path in NAMED_CHECKPOINTS
        self._record = Run(self.folder, self.recipe, self.config.subcommand, config, resumes=resumes)
        vectors = (
            {f"vector/{trait.name}": trait.digest for trait in self._prevention.traits} if self._prevention else {}
        )
        self._record.begin(self.model.source, data.digests() | vectors, self.describe())
        for logger in trainer.loggers:
            logger.log_hyperparams(yaml.safe_load(config) | {"recipe": self.recipe})
        self.introduce()
        if mixture := describe_mixture(data):
            say(mixture)
        self.monitors.introduce()
        if seen := describe_seen(data, self.config.subcommand):
            say(seen)
        if self.subcommand == "fit" and (warning := memory_warning(self.model, trainer)):
            say(warning)
        if self.subcommand == "fit" and self.settings.ckpt_path:
            say(describe_resume(trainer, data.batch_size, self._stored))

    @rank_zero_only
    def _finish(self) -> None:
        """Add the logged metrics, the data's counts and the monitors' sections to the recipe's findings, and finish."""
        findings = self.findings()
        if findings:
            findings = with_probes(replace(findings, records=findings.records or ()), self.probed)
        else:
            findings = Findings(summary=None)
        logged = self.latest_figures()
        data_counts = count_seen(self.datamodule, self.config.subcommand) | count_mixed(self.datamodule)
        if skipped := [count for counts in self.datamodule.files.skipped.values() for count in counts.values()]:
            data_counts["data/skipped"] = sum(skipped)
        sections = list(findings.sections)
        if "train/loss" in logged:  # they go before the last section, which holds the samples
            sections[-1:-1] = self._report_training()
        sentences = [
            self.saver.describe_ending(self.trainer),
            describe_mixture(self.datamodule),
            describe_seen(self.datamodule, self.config.subcommand),
            self.monitors.describe_failures(self.metrics),
        ]
        ending = " ".join(filter(None, sentences))
        remarks = "\n".join(filter(None, [self.monitors.summarise(logged | findings.results), ending]))
        summaries = [*findings.further_summaries, *self.monitors.summaries(self.metrics)]
        results = logged | data_counts | findings.results
        findings = replace(findings, sections=sections, results=results, further_summaries=summaries)
        self._record.finish(f"{self.describe()} {ending}".strip(), findings, remarks)

    def _report_training(self) -> list[Table | Plot]:
        return [*self.plot_training(), *self.monitors.sections(self.metrics)]

    def latest_figures(self) -> dict[str, float]:
        """Return the last value of each logged metric. `val/loss` is that of the exported weights."""
        final = self.monitors.final_metrics(self.metrics)
        final.pop("train/tokens_per_second", None)  # results are the same whenever a run is repeated
        return final | ({"val/loss": self.saver.best_loss} if self.saver.exports_best else {})
