"""Running recipes, and reading what they leave."""

import csv
import json
import random
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file

from datamodules.planning.curriculum import Curriculum
from recipes.anneal import AnnealRecipe
from recipes.audit import AuditRecipe
from recipes.beliefs import BeliefsRecipe
from recipes.compare import CompareRecipe
from recipes.costom import CoSToMRecipe
from recipes.curvature import CurvatureRecipe
from recipes.dpo import DPORecipe
from recipes.grpo import GRPORecipe
from recipes.plansformer import PlansformerRecipe
from recipes.ppo import PPORecipe
from recipes.probe import ProbeRecipe
from recipes.reward import RewardRecipe
from recipes.runtime import Plot
from recipes.runtime.arguments import flatten
from recipes.sft import SFTRecipe

ROOT = Path(__file__).parents[1]
RECIPES = {
    "costom": CoSToMRecipe,
    "sft": SFTRecipe,
    "plansformer": PlansformerRecipe,
    "reward": RewardRecipe,
    "curvature": CurvatureRecipe,
    "anneal": AnnealRecipe,
    "beliefs": BeliefsRecipe,
    "audit": AuditRecipe,
    "ppo": PPORecipe,
    "dpo": DPORecipe,
    "grpo": GRPORecipe,
    "probe": ProbeRecipe,
    "compare": CompareRecipe,
}
UNWATCHED = ["--curvature.every_n_steps=0", "--probes.every_n_steps=0"]


def _render_once(plot, render=Plot.render):
    """Every plot is drawn, but only the first of a title is laid out and saved, which is a fifth of a tiny run."""
    with patch.object(Figure, "savefig") if plot.title in _RENDERED else nullcontext():
        _RENDERED.add(plot.title)
        return render(plot)


_RENDERED = set()
Plot.render = _render_once


def command(recipe, subcommand, folder, *flags):
    return [recipe, subcommand, f"--run_dir={folder}", "--trainer.accelerator=cpu", *map(str, flags)]


def run(*arguments):
    recipe, *rest = command(*arguments)
    return RECIPES[recipe](rest)


def zero_config(folder, stage, **settings):
    """DeepSpeed would leave weights as small as these unsharded."""
    path = folder / f"zero{stage}{''.join(settings)}.json"
    sharding = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000, **settings}
    path.write_text(json.dumps({"zero_optimization": sharding, "train_batch_size": "auto"}))
    return f"--trainer.strategy={path}"


def uneven_files(folder):
    """The flags for 14, 5 and 7 rows under one system message, with one or two replies of 1 to 40 words."""
    rng, flags = random.Random(0), []
    for flag, count in {"path": 14, "val_path": 5, "test_path": 7}.items():
        rows = []
        for _ in range(count):
            roles = ["user", "assistant"] * rng.randint(1, 2)
            texts = [" ".join(rng.choices(["rope", "salt", "needs", "the"], k=rng.choice([1, 5, 40]))) for _ in roles]
            turns = zip(["system", *roles], ["Bob needs the water.", *texts], strict=True)
            rows.append({"messages": [{"role": role, "content": text} for role, text in turns]})
        (folder / f"{flag}.json").write_text(json.dumps(rows))
        flags.append(f"--data.{flag}={folder / flag}.json")
    return flags


def write_problems(folder, count):
    """A PDDL folder of different Blocksworld problems with four blocks."""
    folder.mkdir()
    shutil.copy(ROOT / "datamodules/planning/domains/blocksworld.pddl", folder / "domain.pddl")
    for problem in Curriculum(sizes=[4], counts=(0, 0, count, 0)).tests["test"]:
        (folder / f"{problem.name}.pddl").write_text(problem.to_pddl())
    return folder


def results(folder):
    return json.loads((folder / "results.json").read_text())


def weights(folder, export="export"):
    [path] = (folder / export).glob("*.safetensors")
    return load_file(path)


def predictions(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text("utf-8").splitlines()]


def series(folder, name="train/loss"):
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    return {int(row["step"]): float(row[name]) for row in rows if row[name]}


def assert_same_run(found, expected, tolerance=1e-4):
    torch.testing.assert_close(weights(found), weights(expected), rtol=0, atol=tolerance)
    for name in {"train/loss", "val/loss"} & results(expected).keys():
        own, other = series(found, name), series(expected, name)  # a run that stopped has validated there too
        assert {step: own.get(step) for step in other} == pytest.approx(other, abs=tolerance)
    assert results(found) == pytest.approx(results(expected), abs=tolerance)
    own, other = ([dict(flatten(each)) for each in predictions(folder)] for folder in (found, expected))
    assert own == [pytest.approx(each, abs=tolerance) for each in other]
