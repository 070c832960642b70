import json
import shutil

import pytest

from datamodules import InputError
from datamodules.planning import Curriculum
from datamodules.planning.text import write_plan, write_prompt
from recipes.plansformer import PlansformerRecipe
from tests.runs import results, run

WALKS = {"plans": "random_walk", "sizes": [2], "walk_steps": (2, 8), "counts": (40, 2, 2, 2)}


def save_rows(path, *rows):
    path.write_text("".join(json.dumps({"prompt": prompt, "completion": plan}) + "\n" for prompt, plan in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def wanderer(tmp_path_factory):
    """A planner that was taught the needless detours of random walks."""
    flags = ["--model.name=scratch-2x64", "--data.sizes=[2]", "--data.counts=[3000,4,30,4]", "--data.plans=random_walk"]
    flags += ["--data.walk_steps=[2,8]", "--data.max_new_tokens=40", "--probes.every_n_steps=0"]
    return run("plansformer", "fit", tmp_path_factory.mktemp("wanderer"), *flags).folder.path


def test_a_file_replaces_only_costlier_plans(tmp_path):
    curriculum = Curriculum(**WALKS)
    taught = curriculum.training
    optimal = [solution.plan for solution in curriculum.solver.solve([problem for problem, _ in taught])]
    rows = [
        (write_prompt(problem), write_plan(problem, plan, state_cot=True))
        for (problem, walk), shortest in zip(taught, optimal, strict=True)
        for plan in (walk, shortest, walk)
    ]
    shortened = Curriculum(**WALKS, plans_path=save_rows(tmp_path / "plans.jsonl", *rows)).training
    assert [lesson.problem for lesson in shortened] == [lesson.problem for lesson in taught]
    assert [len(lesson.plan) for lesson in shortened] == list(map(len, optimal)) != [len(plan) for _, plan in taught]


def test_a_file_with_an_invalid_plan_or_another_problem_is_refused(tmp_path):
    curriculum = Curriculum(**WALKS)
    invalid = save_rows(tmp_path / "invalid.jsonl", (write_prompt(curriculum.training[0].problem), "fly a"))
    with pytest.raises(InputError, match=r"invalid.jsonl.*not valid.*no such action"):
        _ = Curriculum(**WALKS, plans_path=invalid).training
    held_out = curriculum.validation[0]
    leaking = save_rows(tmp_path / "leaking.jsonl", (write_prompt(held_out.problem), write_plan(*held_out)))
    with pytest.raises(InputError, match="no training problem"):
        _ = Curriculum(**WALKS, plans_path=leaking).training


def test_rounds_shorten_the_plans_and_resume(wanderer, tmp_path, stages_in_process):
    flags = [f"--run_dir={tmp_path}", f"--model.name={wanderer / 'export'}", "--data.counts=[800,4,30,4]"]
    PlansformerRecipe.main(["shorten", *flags, "--fit.trainer.accelerator=cpu", "--fit.model.lr=0.003"])
    whole = results(tmp_path)
    for key in ("test/n", "test/valid"):
        assert whole[f"start/{key}"] == results(wanderer)[key]
    costs = [whole[f"{name}/data/train/cost_over_teacher"] for name in ("start", "round_1", "round_2")]
    assert costs[0] == 1 > 0.8 > costs[1] >= costs[2]
    trained_lengths = whole["round_2/data/train/plan_length"] / whole["round_1/data/train/plan_length"]
    assert trained_lengths == pytest.approx(costs[2] / costs[1])
    assert whole["round_2/test/optimal"] > whole["start/test/optimal"]
    tested = {row["prompt"] for row in read_rows(tmp_path / "round_2/predictions.jsonl")}
    assert not tested & {row["prompt"] for row in read_rows(tmp_path / "round_2_plans.jsonl")}

    shutil.rmtree(tmp_path / "round_2")
    (tmp_path / "round_2_plans.jsonl").unlink()
    PlansformerRecipe.main(["shorten", f"--run_dir={tmp_path}"])
    assert stages_in_process[2:] == [tmp_path / "round_2"]
    assert results(tmp_path) == whole


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--data.plans=optimal", "cannot be shortened"), ("--fit.data.seed=1", "train on another"), ("--rounds=0", "1")],
)
def test_shorten_refuses_before_any_work(wanderer, tmp_path, flag, message):
    with pytest.raises(InputError, match=message):
        PlansformerRecipe.call(["shorten", f"--run_dir={tmp_path}/run", f"--model.name={wanderer / 'export'}", flag])
    assert not (tmp_path / "run").exists()
