"""The annealing study: each arm is trained, and then measured and scored as all the others are."""

from pathlib import Path
from typing import Any, get_args

import numpy as np

from datamodules.errors import InputError
from datamodules.values.datamodule import BenchmarkDataModule
from datamodules.values.traces import PAPER_ARMS, REASONING_ARMS, Arm
from modules.anneal.comparison import BASE, REWARD_GAIN, Trial, compare_arms
from recipes.anneal.pipeline import Pipeline
from recipes.anneal.report import report_arms
from recipes.anneal.stage_defaults import MEASURING
from recipes.runtime.arguments import flatten
from recipes.runtime.flags import refuse_unused_in_stage
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.stages import Flags, Stages, as_flags, check_flags

MEASURED_BLOCKS = 4


def study(
    run: Stages,
    seeds: list[int] | None = None,
    arms: list[Arm] | None = None,
    benchmarks: list[str] | None = None,
    curvature: Flags = None,
    landscape: Flags = None,
    test: Flags = None,
    own_format: Flags = None,
    **kwargs: Any,
) -> None:
    """Train the four arms, and set their curvature and their benchmark scores side by side.

    Args:
        seeds: One training of each arm for each. By default --seed_everything alone. More can be added later.
        arms: By default the paper's four. `shuffled` is the control for the order of the phases.
        benchmarks: Each a source, or source=path. By default the synthetic built-in one.
        curvature: Flags of recipes.curvature, as in --curvature.batches 16. By default it is in the last four blocks.
        landscape: Likewise, as in --landscape.points 9.
        test: Flags of `test`, as in --test.data.count 100.
        own_format: Changes to --curvature for a reasoning arm's own, longer format, as in --own_format.batches 4.
    """
    pipeline = Pipeline(run, **kwargs)
    examiner = Examiner(pipeline, benchmarks or ["builtin"], curvature, landscape, test, own_format)
    pipeline.begin()
    trials = [examiner.examine_untuned()]
    reward = pipeline.train_reward()
    chosen_arms = [arm for arm in get_args(Arm) if arm in (arms or PAPER_ARMS)]
    for seed in dict.fromkeys(seeds or [run.seed]):
        for arm in chosen_arms:
            folder = f"seed_{seed}/{arm}/"
            trials.append(examiner.examine_arm(arm, seed, folder, pipeline.train(arm, seed, folder)))
    findings = report_arms(compare_arms(trials), list(examiner.tests), reward)
    run.finish(f"{pipeline.lead} Each stage's folder has its report.", findings)


class Examiner:
    """The stages that measure a model's curvature and score it on the benchmarks. Making it checks their flags."""

    def __init__(
        self,
        pipeline: Pipeline,
        benchmarks: list[str],
        curvature: Flags,
        landscape: Flags,
        test: Flags,
        own_format: Flags,
    ) -> None:
        self.pipeline = pipeline
        self.run = pipeline.run
        self.trust = {"model.trust_remote_code": pipeline.source.trust_remote_code}
        last_blocks = "|".join(map(str, range(pipeline.source.depth)[-MEASURED_BLOCKS:]))
        given = {"curvature": curvature or {}, "landscape": landscape or {}}
        self.measuring: list[Flags] = [MEASURING, self.trust, {"curvature.parameters": rf"\.({last_blocks})\."}, given]
        command = check_flags("--curvature or --landscape", "curvature", "measure", as_flags(*self.measuring))
        typed = [flag for flag in self.run.typed_flags if flag.startswith(("curvature.", "landscape."))]
        refuse_unused_in_stage(command, typed)
        self.own_format = {"landscape.points": 0, "curvature": {"top": 1} | (own_format or {})}
        check_flags("--own_format", "curvature", "measure", as_flags(*self.measuring, self.own_format))
        self.radius: dict[str, float] = {}  # that of the untuned model's landscape serves all
        self.tests: dict[str, list[str]] = {}  # each benchmark's flags
        for benchmark in benchmarks:
            self._add_benchmark(benchmark, test)

    def examine_untuned(self) -> Trial:
        model = {f"model.{key}": value for key, value in self.pipeline.model.items() if key == "revision"}
        trial = self._examine(BASE, self.run.seed, f"{BASE}/", model | {"model.name": self.pipeline.source.name})
        if trial.landscape.size:
            self.radius = {"landscape.radius": float(trial.landscape[:, 0].max())}
        return trial

    def examine_arm(self, arm: Arm, seed: int, folder: str, training_results: dict[str, float]) -> Trial:
        last_stage = folder + self.pipeline.algorithm
        trial = self._examine(arm, seed, folder, {"model.name": self.pipeline.export(last_stage)})
        trial.results = training_results | trial.results
        if REWARD_GAIN in training_results:
            trial.item_scores |= _read_reward_gains(RunFolder(self.run.folder.path / last_stage))
        return trial

    def _add_benchmark(self, benchmark: str, test: Flags) -> None:
        source, _, path = benchmark.partition("=")
        if source in self.tests:
            raise InputError(f"--benchmarks names {source} twice. Score the other file with `test`.")
        located = {"data.source": source} | ({"data.path": str(Path(path).expanduser().absolute())} if path else {})
        self.tests[source] = as_flags(self.pipeline.machine, self.trust, located, test)
        command = check_flags("--benchmarks or --test", "anneal", "test", self.tests[source])
        refuse_unused_in_stage(command, self.run.typed_flags, "test.")
        flags = flatten({**located, **(test or {})})
        data_settings = {flag.removeprefix("data."): value for flag, value in flags if flag.startswith("data.")}
        BenchmarkDataModule(self.pipeline.source.chat, **data_settings).describe()  # reads it

    def _examine(self, arm: str, seed: int, folder: str, model: dict[str, Any]) -> Trial:
        results = self._measure(f"{folder}curvature", model, "sft", self.radius)
        if arm in REASONING_ARMS:
            own_results = self._measure(f"{folder}curvature_own", model, arm, self.own_format)
            results |= {key.replace("/", "/own/", 1): value for key, value in own_results.items()}
        path = self.run.folder.path / folder
        item_scores: dict[str, list[float]] = {}
        for source, flags in self.tests.items():
            scores = self.run.stage(folder + source, "anneal", "test", [*flags, *as_flags(model)])
            results |= {key.replace("test", source, 1): value for key, value in scores.items()}
            item_scores |= _read_item_scores(RunFolder(path / source), source)
        batches, landscape = (_read_csv(path / f"curvature/{table}.csv") for table in ("batches", "landscape"))
        return Trial(arm, seed, results, batches, landscape, item_scores)

    def _measure(self, stage: str, model: dict[str, Any], rows_of: str, changes: Flags) -> dict[str, float]:
        rows = {"data.val_path": self.pipeline.rows(rows_of, "test")}
        return self.run.stage(stage, "curvature", "measure", as_flags(*self.measuring, model, rows, changes))


def _read_item_scores(folder: RunFolder, source: str) -> dict[str, list[float]]:
    """Return whether each item of a benchmark was answered rightly, and any log-probabilities of the right options."""
    records = folder.read_rows("predictions.jsonl")
    scores = {f"{source}/accuracy": [float(record["prediction"] == record["answer"]) for record in records]}
    log_probs = [record.get("right_log_prob") for record in records]
    return scores if None in log_probs else scores | {f"{source}/log_prob": log_probs}


def _read_reward_gains(folder: RunFolder) -> dict[str, list[float]]:
    """Return what training added to the reward on each validation prompt."""
    records = [record for record in folder.read_rows("predictions.jsonl") if record["split"] == "val"]
    return {REWARD_GAIN: [record["reward"] - record["reward_start"] for record in records]}


def _read_csv(path: Path) -> np.ndarray:
    return np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2) if path.is_file() else np.empty((0, 3))
