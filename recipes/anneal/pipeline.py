"""The annealing paper's pipeline: one reward model, then SFT and PPO for each arm, or another algorithm."""

import math
import shutil
from typing import Any, Literal, get_args

from datamodules.errors import require_at_least
from datamodules.fingerprints import digest_of
from datamodules.values.corpus import Corpus
from datamodules.values.traces import FINAL, REASONING_ARMS, TUNED_ARMS, Arm
from modules.backbone import ModelSource
from modules.backbone.source import DEFAULT_MODEL
from modules.rl.weighted_rewards import WeightedRewards, as_list
from recipes.anneal.report import report_arm
from recipes.anneal.stage_defaults import training_defaults
from recipes.runtime.arguments import flatten
from recipes.runtime.flags import refuse_unused_in_stage
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.stages import Flags, Stages, as_flags, check_flags
from recipes.runtime.terminal import say

Algorithm = Literal["ppo", "grpo", "dpo"]
_REWARD_OPTIONS = ("reward_weights", "watch", "reward_label", "reward_sees")


class Pipeline:
    """The stages of the annealing study that train: the reward model, and each arm's SFT and PPO.

    Args:
        data: The traces.
        model: For every stage that trains, as in --model.name X.
        trainer: Likewise, as in --trainer.strategy deepspeed_stage_2.
        cpu_bf16: On a CPU with AVX-512 BF16, train and test in bf16-mixed.
        room: A reply is cut at this many times the length of the arm's longest target.
        ask_length: Tell the `rlhf` arm in its prompts how long an answer may be. The other arms learn that by SFT.
        reward: Flags of recipes.reward, as in --reward.model.lr 0.001.
        sft: Flags of recipes.sft.
        ppo: Flags of recipes.ppo. With --ppo.model.reward, no reward model is trained.
        algorithm: What follows SFT. `dpo` needs no reward model: its pairs have one trace, and differ in the answer.
        grpo: Flags of recipes.grpo, for that algorithm.
        dpo: Flags of recipes.dpo, likewise.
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
        algorithm: Algorithm = "ppo",
        grpo: Flags = None,
        dpo: Flags = None,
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
        self.algorithm = algorithm
        last_stage = dict(flatten({"ppo": ppo, "grpo": grpo, "dpo": dpo}[algorithm]))
        self.flags_by_stage = {"reward": dict(flatten(reward)), "sft": dict(flatten(sft)), algorithm: last_stage}
        self.files = RunFolder(run.folder.path.absolute() / "data")
        for stage, stage_flags in self.flags_by_stage.items():
            flags = as_flags(self.shared, self._paths(stage), stage_flags)
            command = check_flags(f"--{stage}, --model or --trainer", stage, "fit", flags)
            refuse_unused_in_stage(command, run.typed_flags, f"{stage}.")
            if stage == "sft":  # it reads all shared flags that any stage does
                refuse_unused_in_stage(
                    command, [flag for flag in run.typed_flags if flag.startswith(("model.", "trainer."))]
                )
        if named := last_stage.get("model.reward"):
            weights, watched, label, sees = (last_stage.get(f"model.{key}") for key in _REWARD_OPTIONS)
            WeightedRewards.open(as_list(named), weights, as_list(watched), label, sees, self.source.trust_remote_code)
        name = self.model.get("name", DEFAULT_MODEL)
        self.lead = f"Model: {name}. Data: {data.describe()}. Algorithm: {algorithm.upper()}."

    def begin(self) -> None:
        self.run.begin(
            self.source,
            self.data.files.digests | {"splits": digest_of(self.data.splits)},
            self.lead,
        )
        for split, rows in self.data.splits.items():
            self.files.write_rows(f"reward_{split}.jsonl", (row.as_pair() for row in rows))
            for arm in TUNED_ARMS:
                self.files.write_rows(f"{arm}_{split}.jsonl", (row.as_lesson(arm) for row in rows))
            if self.ask_length:
                lessons = (row.asking_for(self.data.word_limit).as_lesson("rlhf") for row in rows)
                self.files.write_rows(f"rlhf_{split}.jsonl", lessons)
            for arm in get_args(Arm) if self.algorithm == "dpo" else ():
                is_told = arm == "rlhf" and self.ask_length
                asked = (row.asking_for(self.data.word_limit) if is_told else row for row in rows)
                self.files.write_rows(f"{arm}_pairs_{split}.jsonl", (row.as_pair(arm) for row in asked))

    def train_reward(self) -> dict[str, float]:
        if self.algorithm == "dpo" or "model.reward" in self.flags_by_stage[self.algorithm]:
            return {}
        return self._fit("reward", "reward", "reward", self.run.seed, {})

    def train(self, arm: Arm, seed: int, folder: str = "") -> dict[str, float]:
        """Train one arm. Return its last stage's results, and SFT's under `sft/`."""
        if arm == "rlhf" and self.ask_length:
            say(f"\nThe rlhf arm's prompts ask, in English, for less than {self.data.word_limit} words.")
        tuned = {} if arm == "rlhf" else self._fit(f"{folder}sft", "sft", arm, seed, {})
        longest = max(len(self.source.chat.spell(trace.reply(arm))) for trace in self.data.splits["train"])
        settings: dict[str, Any] = {"data.max_new_tokens": math.ceil(self.room * longest) + 1}
        settings |= {"model.name": self.export(f"{folder}sft")} if tuned else {}
        settings |= {"model.revision": None} if tuned and "revision" in self.model else {}  # the export knows its own
        if self.algorithm == "dpo":
            settings |= self._paths(f"{arm}_pairs")
        else:
            settings |= {"model.reward": self.export("reward")}
            settings |= {"model.answer_after": FINAL} if arm in REASONING_ARMS else {}
        results = self._fit(folder + self.algorithm, self.algorithm, arm, seed, settings)
        return results | {f"sft/{key}": value for key, value in tuned.items()}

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
    """Train one arm: SFT on its kind of reply, and then PPO, GRPO or DPO for the final answer.

    Args:
        arm: What SFT is on: nothing, answers alone, standard traces, annealing traces, or their phases shuffled.
    """
    pipeline = Pipeline(run, **kwargs)
    pipeline.begin()
    results = {f"reward/{key}": value for key, value in pipeline.train_reward().items()} | pipeline.train(arm, run.seed)
    with run.folder.staged("export") as path:
        shutil.copytree(pipeline.export(pipeline.algorithm), path)
    run.finish(f"The {arm} arm. {pipeline.lead} Each stage's folder has its report.", report_arm(arm, results))
