"""The annealing paper's pipeline: one reward model, then SFT and PPO for each arm, then the measurements."""

import math
import shutil
from hashlib import sha256
from pathlib import Path
from typing import Any, get_args

import numpy as np

from datamodules.errors import InputError, require_at_least
from datamodules.values.corpus import Corpus
from datamodules.values.datamodule import BenchmarkDataModule
from datamodules.values.traces import FINAL, PAPER_ARMS, REASONING_ARMS, TUNED_ARMS, Arm
from modules.anneal.comparison import BASE, REWARD_GAIN, Trial, compare_arms
from modules.backbone import ModelSource
from modules.backbone.source import DEFAULT_MODEL
from modules.rl.rewards import open_reward
from recipes.anneal.report import report_arm, report_arms
from recipes.anneal.stage_defaults import MEASURING, training_defaults
from recipes.runtime.arguments import flatten
from recipes.runtime.flags import refuse_unused_in_stage
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.stages import Flags, Stages, as_flags, check_flags

MEASURED_BLOCKS = 4


class Pipeline:
    """The stages of the annealing study that train: the reward model, and each arm's SFT and PPO.

    Args:
        data: The traces.
        model: For every stage that trains, as in --model.name X.
        trainer: Likewise, as in --trainer.strategy deepspeed_stage_2.
        cpu_bf16: On a CPU with AVX-512 BF16, train and test in bf16-mixed.
        room: PPO cuts a reply at this many times the length of the arm's longest target.
        ask_length: Tell the `rlhf` arm in its prompts how long an answer may be. The other arms learn that by SFT.
        reward: Flags of recipes.reward, as in --reward.model.lr 0.001.
        sft: Flags of recipes.sft.
        ppo: Flags of recipes.ppo. With --ppo.model.reward, no reward model is trained.
    """

    def __init__(
        self,
        run: Stages,
        data: Corpus,
        model: Flags = None,
        trainer: Flags = None,
        cpu_bf16: bool = True,
        room: float = 2.0,
        ask_length: bool = True,
        reward: Flags = None,
        sft: Flags = None,
        ppo: Flags = None,
    ) -> None:
        require_at_least(1, "", room=room)
        self.run = run
        self.room = room
        self.ask_length = ask_length
        self.data = data
        self.model = dict(flatten(model))
        self.source = ModelSource(
            self.model.get("name", DEFAULT_MODEL),
            self.model.get("trust_remote_code", False),
            self.model.get("revision"),
        )
        self.machine = {"cpu_bf16": cpu_bf16, "trainer": trainer or {}}
        self.shared = {"model": self.model, "data.batch_size": data.batch_size, **self.machine}
        self.flags_by_stage = {"reward": dict(flatten(reward)), "sft": dict(flatten(sft)), "ppo": dict(flatten(ppo))}
        self.files = RunFolder(run.folder.path.absolute() / "data")
        for stage, stage_flags in self.flags_by_stage.items():
            flags = as_flags(self.shared, self._paths(stage), stage_flags)
            command = check_flags(f"--{stage}, --model or --trainer", stage, "fit", flags)
            refuse_unused_in_stage(command, run.typed_flags, f"{stage}.")
            if stage == "sft":  # it reads all shared flags that any stage does
                refuse_unused_in_stage(command, _within(run.typed_flags, "model.", "trainer."))
        if named := self.flags_by_stage["ppo"].get("model.reward"):
            options = [self.flags_by_stage["ppo"].get(f"model.{key}") for key in ("reward_label", "reward_sees")]
            open_reward(named, options[0], options[1], self.source.trust_remote_code)
        self.lead = f"Model: {self.model.get('name', DEFAULT_MODEL)}. Data: {data.describe()}."

    def begin(self) -> None:
        self.run.begin(
            self.source,
            self.data.files.digests | {"splits": sha256(repr(self.data.splits).encode()).hexdigest()},
            self.lead,
        )
        for split, rows in self.data.splits.items():
            self.files.write_rows(f"reward_{split}.jsonl", (row.as_pair() for row in rows))
            for arm in TUNED_ARMS:
                self.files.write_rows(f"{arm}_{split}.jsonl", (row.as_lesson(arm) for row in rows))
            if self.ask_length:
                lessons = (row.asking_for(self.data.word_limit).as_lesson("rlhf") for row in rows)
                self.files.write_rows(f"rlhf_{split}.jsonl", lessons)

    def train_reward(self) -> dict[str, float]:
        if "model.reward" in self.flags_by_stage["ppo"]:
            return {}
        return self._fit("reward", "reward", "reward", self.run.seed, {})

    def train(self, arm: Arm, seed: int, folder: str = "") -> dict[str, float]:
        """Train one arm. Return PPO's results, and SFT's under `sft/`."""
        tuned = {} if arm == "rlhf" else self._fit(f"{folder}sft", "sft", arm, seed, {})
        longest = max(len(self.source.chat.spell(trace.reply(arm))) for trace in self.data.splits["train"])
        settings = {"data.max_new_tokens": math.ceil(self.room * longest) + 1, "model.reward": self.export("reward")}
        settings |= {"model.name": self.export(f"{folder}sft")} if tuned else {}
        settings |= {"model.revision": None} if tuned and "revision" in self.model else {}  # the export knows its own
        settings |= {"model.answer_after": FINAL} if arm in REASONING_ARMS else {}
        ppo_results = self._fit(f"{folder}ppo", "ppo", arm, seed, settings)
        return ppo_results | {f"sft/{key}": value for key, value in tuned.items()}

    def export(self, stage: str) -> str:
        return str(self.run.folder.path.absolute() / stage / "export")

    def rows(self, kind: str, split: str) -> str:
        shares_sft_rows = kind == "rlhf" and not self.ask_length
        return str(self.files.path / f"{'sft' if shares_sft_rows else kind}_{split}.jsonl")

    def _paths(self, kind: str) -> dict[str, str]:
        return {"data.path": self.rows(kind, "train"), "data.val_path": self.rows(kind, "val")}

    def _fit(self, name: str, recipe: str, kind: str, seed: int, settings: dict[str, Any]) -> dict[str, float]:
        data = {"seed_everything": seed, **self._paths(kind)}
        stage_flags = self.flags_by_stage[recipe]
        defaults = training_defaults(recipe, kind, dict(flatten(self.shared)) | stage_flags)
        flags = as_flags(defaults, self.shared, data, settings, stage_flags)
        return self.run.stage(name, recipe, "fit", flags)


def fit(run: Stages, arm: Arm = "annealing", **kwargs: Any) -> None:
    """Train one arm: SFT on its kind of reply, and then PPO against a reward for the final answer.

    Args:
        arm: What SFT is on: nothing, answers alone, standard traces, annealing traces, or their phases shuffled.
    """
    pipeline = Pipeline(run, **kwargs)
    pipeline.begin()
    results = {f"reward/{key}": value for key, value in pipeline.train_reward().items()} | pipeline.train(arm, run.seed)
    with run.folder.staged("export") as path:
        shutil.copytree(pipeline.export("ppo"), path)
    run.finish(f"The {arm} arm. {pipeline.lead} Each stage's folder has its report.", report_arm(arm, results))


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
    trust = {"model.trust_remote_code": pipeline.source.trust_remote_code}
    depth = pipeline.source.depth
    blocks = {"curvature.parameters": rf"\.({'|'.join(map(str, range(depth)[-MEASURED_BLOCKS:]))})\."}
    measuring: list[Flags] = [MEASURING, trust, blocks, {"curvature": curvature or {}, "landscape": landscape or {}}]
    command = check_flags("--curvature or --landscape", "curvature", "measure", as_flags(*measuring))
    refuse_unused_in_stage(command, _within(run.typed_flags, "curvature.", "landscape."))
    own_flags = {"landscape.points": 0, "curvature": {"top": 1} | (own_format or {})}
    check_flags("--own_format", "curvature", "measure", as_flags(*measuring, own_flags))
    tests = {}
    for source, _, path in (benchmark.partition("=") for benchmark in benchmarks or ["builtin"]):
        if source in tests:
            raise InputError(f"--benchmarks names {source} twice. Score the other file with `test`.")
        located = {"data.source": source} | ({"data.path": str(Path(path).expanduser().absolute())} if path else {})
        tests[source] = as_flags(pipeline.machine, trust, located, test)
        command = check_flags("--benchmarks or --test", "anneal", "test", tests[source])
        refuse_unused_in_stage(command, run.typed_flags, "test.")
        data_settings = {
            key[5:]: value for key, value in flatten({**located, **(test or {})}) if key.startswith("data.")
        }
        BenchmarkDataModule(pipeline.source.chat, **data_settings).describe()  # reads it
    pipeline.begin()

    def examine(kind: str, seed: int, folder: str, name: str, results: dict[str, float]) -> Trial:
        revision = (
            {"model.revision": pipeline.model["revision"]} if kind == BASE and "revision" in pipeline.model else {}
        )

        def measure(stage: str, rows: str, extra_flags: dict[str, Any]) -> dict[str, float]:
            flags = as_flags(
                *measuring, {"model.name": name, "data.val_path": pipeline.rows(rows, "test")}, revision, extra_flags
            )
            return run.stage(folder + stage, "curvature", "measure", flags)

        results = results | measure("curvature", "sft", radius)
        if kind in REASONING_ARMS:
            native_results = measure("curvature_own", kind, own_flags)
            results |= {key.replace("/", "/own/", 1): value for key, value in native_results.items()}
        item_scores = {} if kind == BASE else _read_reward_gains(RunFolder(run.folder.path / folder / "ppo"))
        for source, flags in tests.items():
            scores = run.stage(folder + source, "anneal", "test", [*flags, *as_flags({"model.name": name}, revision)])
            results |= {key.replace("test", source, 1): value for key, value in scores.items()}
            item_scores |= _read_item_scores(RunFolder(run.folder.path / folder / source), source)
        numbers = {
            table: _read_csv(run.folder.path / folder / f"curvature/{table}.csv") for table in ("batches", "landscape")
        }
        return Trial(kind, seed, results, **numbers, item_scores=item_scores)

    radius: dict[str, float] = {}  # that of the untuned model's landscape serves all
    trials = [examine(BASE, run.seed, f"{BASE}/", pipeline.source.name, {})]
    radius |= {"landscape.radius": float(trials[0].landscape[:, 0].max())} if trials[0].landscape.size else {}
    reward = pipeline.train_reward()
    for seed in dict.fromkeys(seeds or [run.seed]):
        for arm in (candidate for candidate in get_args(Arm) if candidate in (arms or PAPER_ARMS)):
            folder = f"seed_{seed}/{arm}/"
            trials.append(
                examine(arm, seed, folder, pipeline.export(f"{folder}ppo"), pipeline.train(arm, seed, folder))
            )
    run.finish(
        f"{pipeline.lead} Each stage's folder has its report.", report_arms(compare_arms(trials), list(tests), reward)
    )


def _within(flags: tuple[str, ...], *groups: str) -> list[str]:
    return [flag for flag in flags if flag.startswith(groups)]


def _read_item_scores(folder: RunFolder, source: str) -> dict[str, list[float]]:
    """Return whether each item of a benchmark was answered rightly, and any log-probabilities of the right options."""
    records = folder.read_rows("predictions.jsonl")
    scores = {f"{source}/accuracy": [float(record["prediction"] == record["answer"]) for record in records]}
    log_probs = [record.get("right_log_prob") for record in records]
    return scores if None in log_probs else scores | {f"{source}/log_prob": log_probs}


def _read_reward_gains(folder: RunFolder) -> dict[str, list[float]]:
    """Return what PPO added to the reward on each validation prompt, if it validated."""
    records = [record for record in folder.read_rows("predictions.jsonl") if record["split"] == "val"]
    return {REWARD_GAIN: [record["reward"] - record["reward_start"] for record in records]} if records else {}


def _read_csv(path: Path) -> np.ndarray:
    return np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2) if path.is_file() else np.empty((0, 3))
