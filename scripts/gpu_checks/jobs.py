"""Every recipe's smallest job. The tests run the same ones on a simulated accelerator."""

import json
from pathlib import Path

_TWO_STEPS = ["--trainer.max_steps=2", "--model.optimizer=adamw", "--model.lr=0.001"]
_CURVATURE = ["--curvature.max_products=3", "--curvature.batches=1", "--curvature.batch_size=1"]
_MONITORS = [*_CURVATURE, "--curvature.every_n_steps=9", "--probes.every_n_steps=9"]
_MODEL = "--model.name={model}"
_SFT_EXPORT = "--model.name={runs}/sft/export"
_LABELS = ["--data.count=12", "--label.pattern=[a-m]$", "--label.max_new_tokens=2"]
_ROWS = ["--data.builtin_sizes=[4,2,2]", "--data.max_new_tokens=2"]
_GROUPS = ["--model.group_size=2", "--model.kl_coef=0.1"]
_DIALOGUES = ["--data.builtin_sizes=[8,4,1]", "--model.read_layer=0"]
_TRACING = ["--layers=[0]", "--tune_steps=0", "--written=1"]
_STEERING = ["--steering.alphas=[1]", "--steering.random=1", "--max_new_tokens=2"]
_TRAITS = ["--traits.paths=[{runs}/vector]", "--traits.prevent=1", "--traits.label.pattern=e"]
_TRAITS += ["--traits.max_new_tokens=2"]
JOBS = {  # in order, since later ones read what earlier ones export
    "sft": ["sft", "fit", _MODEL, *_ROWS, "--model.gradient_checkpointing=true", "--model.lr=1e-4"],
    "sft-full": ["sft", "fit", _MODEL, *_TWO_STEPS, *_ROWS, "--model.tuning=full"],
    "sft-checkpoint": ["sft", "test", *_ROWS, "--ckpt_path={runs}/sft/checkpoints/last.ckpt"],
    "reward": ["reward", "fit", _SFT_EXPORT, *_TWO_STEPS, "--data.path={inputs}/pairs.json"],
    "ppo": ["ppo", "fit", _SFT_EXPORT, *_TWO_STEPS, *_ROWS, "--model.reward={runs}/reward/export"],
    "dpo": ["dpo", "fit", _SFT_EXPORT, *_TWO_STEPS, *_ROWS],
    "dpo-full": ["dpo", "fit", _MODEL, *_TWO_STEPS, *_ROWS, "--model.tuning=full"],
    "grpo": ["grpo", "fit", _SFT_EXPORT, *_TWO_STEPS, *_ROWS, "--model.reward={runs}/reward/export", *_GROUPS],
    "costom": ["costom", "fit", _MODEL, *_TWO_STEPS, *_DIALOGUES, *_MONITORS],
    "trace": ["costom", "trace", _MODEL, "--data.builtin_sizes=[3,2,2]", *_TRACING],
    "plansformer": [
        *("plansformer", "fit", "--model.name=scratch-2x32", "--model.lr=1e-5"),
        *("--data.counts=[8,2,2,2]", "--data.sizes=[3]", "--data.max_new_tokens=4"),
    ],
    "anneal": ["anneal", "test", _MODEL, "--data.count=4"],
    "curvature": ["curvature", "measure", _SFT_EXPORT, _ROWS[0], *_CURVATURE, "--landscape.points=3"],
    "probe": ["beliefs", "probe", _MODEL, "--data.count=5", "--folds=2", "--variations=[]", "--pca=[2]"],
    "steer": ["beliefs", "steer", _MODEL, "--data.count=5", "--caa_alphas=[30]", "--heads=[2]", "--random=2"],
    "vector": ["beliefs", "vector", _MODEL, "--data.path={inputs}/contrasts.json", "--layer=0", *_STEERING],
    "generate": ["beliefs", "generate", _MODEL, "--vector_path={runs}/vector", "--prompt=Hi", "--max_new_tokens=2"],
    "traits": ["sft", "fit", _MODEL, *_TWO_STEPS, *_ROWS, *_TRAITS, "--model.anchor=1"],
    "screen": ["probe", "screen", _MODEL, "--vector_path={runs}/vector", "--data.path={inputs}/pairs.json"],
    "diff": ["probe", "diff", _SFT_EXPORT, "--max_new_tokens=2"],
    "disposition": ["audit", "disposition", _MODEL, "--tuned={runs}/sft-full/export", *_LABELS],
    "prefill": ["audit", "prefill", _MODEL, *_LABELS],
}  # fmt: skip


def write_inputs(folder: Path) -> None:
    """Write the data files that the jobs read from `{inputs}`."""
    pairs = [{"instruction": f"Bob {number}", "chosen": "the rope", "rejected": "salt"} for number in range(12)]
    contrasts = [
        {"prompt": f"Bob {number}", "positive": " needs water", "negative": " wants salt"} for number in range(6)
    ]
    (folder / "pairs.json").write_text(json.dumps(pairs))
    (folder / "contrasts.json").write_text(json.dumps(contrasts))


def job_command(job: str, model: str, inputs: Path, runs: Path) -> list[str]:
    """Return a job's recipe, subcommand and flags. The run goes to `runs / job`."""
    recipe, subcommand, *flags = JOBS[job]
    flags = [flag.format(model=model, inputs=inputs, runs=runs) for flag in flags]
    return [recipe, subcommand, f"--run_dir={runs / job}", *flags]
