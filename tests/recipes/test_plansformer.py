import json
import shutil

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules import InputError
from datamodules.planning import Curriculum
from datamodules.planning.generators import builtin_domain
from datamodules.planning.reading import parse_problem
from datamodules.planning.solving import Solution
from datamodules.planning.validation import validate
from modules.backbone.replies import Reply
from modules.plansformer import Attempt, Plansformer, score_attempts
from recipes.plansformer import PlansformerRecipe
from recipes.plansformer.report import report_attempts
from recipes.runtime.arguments import find_presets
from tests.datamodules.test_pddl import problem_of
from tests.datamodules.test_planning import DOMAIN, DOORS, VAULT
from tests.processes import run_on_two_ranks
from tests.runs import assert_same_run, command, predictions, results, run, zero_config

SMALL = ["--model.name=scratch-2x32", "--data.counts=[64,12,12,5]", "--data.sizes=[3]", "--data.max_new_tokens=24"]


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    flags = ["--model.name=scratch-2x64", "--data.sizes=[2]", "--data.counts=[6000,40,40,10]", "--data.state_cot=true"]
    return run("plansformer", "fit", tmp_path_factory.mktemp("learnt"), *flags, "--data.max_new_tokens=80")


@pytest.fixture
def doors(tmp_path):
    (folder := tmp_path / "doors").mkdir()
    (folder / "domain.pddl").write_text(DOORS.replace("\n", "\r\n"), "utf-8-sig")
    (folder / "Vault 1.PDDL").write_text(VAULT)
    (folder / "shed.pddl").write_text(VAULT.replace("(at vault)", "(at shed)"))
    return ["--data.source=pddl", f"--data.path={folder}"]


def test_a_model_from_scratch_learns_two_blocks(learnt):
    figures, records = results(learnt.folder.path), predictions(learnt.folder.path)
    assert figures["test/valid"] > 0.7
    assert figures["test/valid"] == sum(each["outcome"] == "valid" for each in records if each["set"] == "test") / 40
    failures = [share for key, share in figures.items() if key.startswith("test/ood/failure")]
    assert figures["test/ood/valid"] + sum(failures) == pytest.approx(1)
    assert figures["data/train/size_2/coverage"] == 1
    assert figures.keys() >= {f"{part}probes/validity/layer_1/f1" for part in ("", "test/", "test/ood/")}
    assert figures["probes/holding/layer_1/auroc"] > 0.5


def test_plans_and_ranks_are_those_of_plain_transformers(learnt):
    export = learnt.folder.path / "export"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(export), AutoTokenizer.from_pretrained(export)
    for record in predictions(learnt.folder.path)[::10]:
        ids = tokenizer(record["prompt"], return_tensors="pt").input_ids
        written = model.generate(ids, do_sample=False, max_new_tokens=80)[0, ids.shape[1] :]
        assert tokenizer.decode(written, skip_special_tokens=True).strip() == record["prediction"]

    @torch.no_grad()
    def log_prob(text, action):
        ids = tokenizer(f"{text}{' '.join(action)}\n", return_tensors="pt").input_ids
        tokens = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return tokens[len(tokenizer.encode(text)) - 1 :].sum()

    strict = [
        min(log_prob(each.text, action) for action in each.valid)
        > max(log_prob(each.text, action) for action in each.invalid)
        for each in learnt.datamodule.situations[:40]
    ]
    assert results(learnt.folder.path)["test/rank/strict"] == pytest.approx(float(sum(strict)) / 40)


def test_an_export_remembers_state_cot_and_scores_the_same(learnt, tmp_path):
    flags = ["--data.sizes=[2]", "--data.counts=[0,0,40,10]", "--data.max_new_tokens=80", "--samples=1"]
    run("plansformer", "test", tmp_path, "--model.name", learnt.folder.path / "export", *flags)
    found, expected = results(tmp_path), results(learnt.folder.path)
    probed = {key: found.pop(key) for key in list(found) if "/probes/" in key}
    assert found == pytest.approx({key: expected[key] for key in found})
    assert probed == pytest.approx({key: expected[key] for key in probed}, abs=0.05)  # rounding breaks ties anew


def test_predict_hands_back_valid_plans_alone_and_test_counts_the_same(tmp_path):
    data = ["--data.sizes=[2]", "--data.counts=[1100,8,40,10]", "--data.max_new_tokens=24", "--probes.every_n_steps=0"]
    half_learnt = run("plansformer", "fit", tmp_path / "fitted", "--model.name=scratch-2x64", *data).folder.path
    flags = ["--model.name", half_learnt / "export", *data, "--samples=24"]
    planned = run("plansformer", "predict", tmp_path / "planned", *flags)
    problems = {problem.name: problem for _, problem in planned.datamodule.tests}
    plans = {path.stem: path.read_text().splitlines() for path in (tmp_path / "planned/plans").iterdir()}
    failures = json.loads((tmp_path / "planned/failures.json").read_text())
    assert sorted([*plans, *failures]) == sorted(problems)
    for name, lines in plans.items():
        assert validate(problems[name], [tuple(line[1:-1].split()) for line in lines]).outcome == "valid"
    greedy = {record["problem"] for record in predictions(half_learnt) if record["outcome"] == "valid"}
    assert greedy < plans.keys()

    run("plansformer", "test", tmp_path / "tested", *flags, "--data.batch_size=5")
    figures = results(tmp_path / "tested")
    assert figures["test/valid"] == results(half_learnt)["test/valid"]
    assert figures["test/best_of_n/valid"] == sum(name.startswith("test") for name in plans) / 40
    assert figures["test/ood/best_of_n/valid"] == sum(name.startswith("ood") for name in plans) / 10


def test_the_best_plan_is_the_cheapest_valid_sample():
    problem = problem_of(goal="(at den)")
    texts = ("go hall attic", "go hall den", "go attic den", "go hall attic\ngo attic den")
    greedy, *samples = (Attempt("test", problem, Reply(text, True)) for text in texts)
    assert greedy.best is None
    greedy.samples = samples
    assert greedy.best.reply.text == texts[-1]


def test_a_plan_cut_at_the_limit_is_not_valid():
    problem = parse_problem(VAULT.replace("(at vault)", "(at shed)"), DOMAIN)
    outcomes = [
        Attempt("test", problem, Reply(*reply)).outcome
        for reply in (("go hall shed", True), ("go hall shed\ngo", False))
    ]
    assert outcomes == ["valid", "unfinished"]


def test_with_costs_the_cheapest_plan_is_optimal_and_the_shortest_is_not():
    problem = problem_of(goal="(at den)")
    texts = ("go hall den", "go hall attic\ngo attic den", "go hall attic")
    attempts = [Attempt("test", problem, Reply(text, True)) for text in texts]
    findings = report_attempts(attempts, score_attempts(attempts, Curriculum()))
    assert [attempt.is_optimal for attempt in attempts] == [False, True, False]
    assert [(row["cost"], row["optimal_cost"]) for row in findings.records] == [(9, 4), (4, 4), (None, None)]
    assert findings.results["test/optimal"] == pytest.approx(1 / 3)
    assert findings.results["test/length_ratio"] == findings.results["test/length_ratio/optimum"] == (9 / 4 + 1) / 2


def test_without_an_optimum_a_plans_length_is_held_against_lamas(monkeypatch):
    pytest.importorskip("up_fast_downward")
    curriculum = Curriculum()
    monkeypatch.setattr(curriculum.solver, "solve", lambda problems: [Solution(None, "too slow")] * len(problems))
    problem = parse_problem(VAULT.replace("(at vault)", "(at shed)"), DOMAIN)
    figures = score_attempts(
        [Attempt("test", problem, Reply("go hall shed\ngo shed hall\ngo hall shed", True))], curriculum
    )
    assert figures["test/length_ratio"] == figures["test/length_ratio/lama"] == 3
    assert "test/length_ratio/optimum" not in figures


def test_under_canonical_names_a_files_names_change_nothing_and_come_back_in_its_plans(tmp_path):
    flags = ["--data.plans=satisficing", "--data.canonical_names=true", "--data.state_cot=short", "--data.sizes=[2,3]"]
    flags += ["--model.name=scratch-2x64", "--data.counts=[2400,1,1,1]", "--probes.every_n_steps=0"]
    fitted = run("plansformer", "fit", tmp_path / "fit", *flags, "--data.max_new_tokens=60")
    assert fitted.datamodule.train_dataloader().seed is None
    (folder := tmp_path / "problems").mkdir()
    (folder / "domain.pddl").write_text(builtin_domain("blocksworld").text)
    towers = {"first": ("apple", "pear", "fig"), "second": ("z9", "a02", "a00")}
    for name, (top, middle, bottom) in towers.items():
        (folder / f"{name}.pddl").write_text(
            f"(define (problem p) (:domain d) (:objects {top} {middle} {bottom}) (:init (handempty) (clear {top}) "
            f"(clear {middle}) (ontable {top}) (on {middle} {bottom}) (ontable {bottom})) (:goal (on {top} {middle})))"
        )
    data = ["--data.source=pddl", f"--data.path={folder}", "--data.max_new_tokens=60"]
    run("plansformer", "predict", tmp_path / "plans", "--model.name", tmp_path / "fit/export", *data)
    for name, (top, middle, _) in towers.items():
        assert (tmp_path / f"plans/plans/{name}.plan").read_text() == f"(pick-up {top})\n(stack {top} {middle})\n"
    first, second = predictions(tmp_path / "plans")
    assert first["prediction"] == second["prediction"]
    assert first["prediction"].startswith("goal:")
    with pytest.raises(InputError, match="trained with canonical names"):
        Plansformer(str(tmp_path / "fit/export"), canonical_names=False)


def test_a_folder_is_solved_trained_on_and_planned_for(doors, tiny, tmp_path):
    PlansformerRecipe.main(["solve", f"--run_dir={tmp_path / 'solved'}", *doors])
    assert (tmp_path / "solved/plans/shed.plan").read_text() == "(go hall shed)\n"
    steps = [tuple(line[1:-1].split()) for line in (tmp_path / "solved/plans/Vault 1.plan").read_text().splitlines()]
    assert validate(parse_problem(VAULT, DOMAIN), steps).outcome == "valid"

    flags, training = [*doors, "--data.max_new_tokens=5"], ["--data.plans=random_walk_pp", "--data.counts=[16,8,0,0]"]
    run("plansformer", "fit", tmp_path / "fitted", "--model.name", tiny(), *flags, *training)
    assert results(tmp_path / "fitted")["test/n"] == 1
    run("plansformer", "predict", tmp_path / "planned", "--model.name", tmp_path / "fitted/export", *flags)
    assert json.loads((tmp_path / "planned/failures.json").read_text()).keys() == {"shed", "Vault 1"}
    assert not (tmp_path / "planned/plans").exists()


def test_an_unsolvable_problem_is_reported_and_the_rest_are_kept(doors, tmp_path, capsys):
    (tmp_path / "doors/shut.pddl").write_text(VAULT.replace("(opens shiny vault)", ""))
    with pytest.raises(SystemExit, match="2"):
        PlansformerRecipe.main(["solve", f"--run_dir={tmp_path / 'run'}", *doors])
    assert "shut: no plan exists" in capsys.readouterr().err
    assert len(list((tmp_path / "run/plans").iterdir())) == 2


def test_the_written_data_trains_under_sft_as_it_does_here(tmp_path):
    here = run("plansformer", "fit", tmp_path / "here", *SMALL)
    PlansformerRecipe.main(["data", f"--run_dir={tmp_path / 'data'}", *SMALL[1:3]])
    flags = ["--model.name", here.folder.path / "export", f"--data.val_path={tmp_path / 'data/val.jsonl'}"]
    there = run("sft", "validate", tmp_path / "there", *flags)
    assert results(there.folder.path)["val/loss"] == pytest.approx(results(here.folder.path)["val/loss"], rel=1e-4)


def test_a_study_resumes_where_it_stopped(tmp_path, stages_in_process):
    PlansformerRecipe.main(["study", f"--run_dir={tmp_path}", "--fit.trainer.accelerator=cpu", *SMALL])
    whole = results(tmp_path)
    assert whole["random_walk/data/train/plan_length"] > whole["optimal/data/train/plan_length"]
    assert json.loads((tmp_path / "optimal_cot/export/glassfit.json").read_text())["state_cot"]

    shutil.rmtree(tmp_path / "random_walk")
    PlansformerRecipe.main(["study", f"--run_dir={tmp_path}"])
    assert stages_in_process[6:] == [tmp_path / "random_walk"]
    assert results(tmp_path) == whole
    with pytest.raises(InputError, match="other settings"):
        PlansformerRecipe.call(["study", f"--run_dir={tmp_path}", "--data.source=logistics"])


def test_a_study_takes_further_seeds_and_reports_their_mean(tmp_path, stages_in_process):
    flags = ["study", f"--run_dir={tmp_path}", "--trainer.accelerator=cpu", "--probes.every_n_steps=0", *SMALL]
    PlansformerRecipe.main(flags)
    PlansformerRecipe.main([*flags, "--seeds", "[0,1]"])
    assert [path.parent.name for path in stages_in_process[6:]] == ["seed_1"] * 6
    first, second = (results(tmp_path / folder)["test/rank/auroc"] for folder in ("optimal", "seed_1/optimal"))
    assert first != second
    assert results(tmp_path)["optimal/test/rank/auroc"] == pytest.approx((first + second) / 2)


def test_a_model_from_scratch_takes_a_users_domain_in_whole_words(tmp_path, doors):
    flags = ["--model.name=scratch-2x32", "--data.counts=[16,0,0,0]", "--data.max_new_tokens=8", *doors]
    folder = run("plansformer", "fit", tmp_path / "run", *flags, "--data.plans=random_walk").folder.path
    assert len(AutoTokenizer.from_pretrained(folder / "export").tokenize("unlock opens, lies")) == 3
    run("plansformer", "test", tmp_path / "test", f"--ckpt_path={folder / 'checkpoints/last.ckpt'}", *doors)
    assert results(tmp_path / "test")["test/n"]


def test_two_ranks_under_zero_3_give_what_one_does(tmp_path):
    pytest.importorskip("deepspeed")
    flags = [
        *SMALL,
        "--model.optimizer=sgd",
        "--model.lr=0.3",
        "--data.counts=[40,5,7,3]",
        "--probes.every_n_steps=0",
        "--trainer.log_every_n_steps=1",
    ]
    first = run("plansformer", "fit", tmp_path / "first", *flags, "--data.batch_size=8").folder.path
    sampling = ["--model.name", first / "export", *SMALL[1:], "--data.counts=[0,0,3,0]", "--samples=4"]
    zero = ["--data.batch_size=4", zero_config(tmp_path, 3)]
    run_on_two_ranks(
        [
            command("plansformer", "fit", tmp_path / "two", *flags, *zero),
            command("plansformer", "predict", tmp_path / "two_plans", *sampling, *zero),
        ]
    )
    assert_same_run(tmp_path / "two", first)
    run("plansformer", "predict", tmp_path / "plans", *sampling)
    assert predictions(tmp_path / "two_plans") == predictions(tmp_path / "plans")


@pytest.mark.parametrize("preset", find_presets("plansformer"))
def test_every_preset_trains_at_a_tiny_size(preset, tiny, tmp_path):
    model = ["--model.name", tiny("gemma2", 2)] if "gemma" in preset else []
    recipe = run("plansformer", "fit", tmp_path, "--preset", preset, *SMALL, "--data.sizes=[4]", *model)
    assert recipe.model.hparams["lr"] == yaml.safe_load(find_presets("plansformer")[preset].read_text())["model"]["lr"]
    assert results(tmp_path)["test/n"] == 12
