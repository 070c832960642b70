"""The instruments in recipes, alone and on two ranks, and `recipes.curvature`."""

import csv
import json
from itertools import cycle

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from datamodules import InputError
from datamodules.probing import ProbeSet
from modules.probing import Probes, read_states, survey_layers
from modules.sft import SFT
from recipes.curvature import CurvatureRecipe
from recipes.runtime import redrawing
from tests.dense import assert_extremes, dense_eigenvalues
from tests.processes import run_on_two_ranks
from tests.runs import assert_same_run, command, results, run, series, uneven_files, weights, zero_config

LABELLED = [
    {"text": f"{who} wants {item}{'!' * n}", "label": item == "salt", "label_who": who, "group": n}
    for n in range(8)
    for who in ("Alice", "Bob")
    for item in ("rope", "salt")
]
STRATEGIES = ("ddp", "zero1", "zero2", "zero3")
_LESS = {"every_n_steps": 4, "batches": 2, "batch_size": 2, "top": 1, "smallest": False, "tolerance": 0.1}
VARIANTS = {  # each with its stage of ZeRO
    "full": (3, {"model": {"tuning": "full", "lora_rank": None}, "curvature": _LESS | {"trace_samples": 2}}),
    "muon": (2, {"model": {"optimizer": "muon"}, "curvature": _LESS | {"top": 0}}),
}


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitors")
    (folder / "labelled.json").write_text(json.dumps(LABELLED))
    flags = [*uneven_files(folder), "--model.name", tiny(depth=2), "--model.lr=0.01", "--model.schedule=constant"]
    flags += ["--model.gradient_checkpointing=true", "--data.max_new_tokens=2", '--config={"model": {"lora_rank": 2}}']
    curvature = {"every_n_steps": 4, "batches": 3, "batch_size": 1, "tolerance": 0.05}
    monitors = [f"--config={json.dumps({'curvature': curvature})}"]  # so that a test can turn it off
    monitors += [f"--data.probe_path={folder / 'labelled.json'}", "--probes.every_n_steps=2", "--probes.batch_size=11"]
    return folder, flags, monitors


@pytest.fixture(scope="module")
def alone(job):
    folder, flags, monitors = job
    return run("sft", "fit", folder / "alone", *flags, *monitors, "--data.batch_size=4").folder.path


@pytest.fixture(scope="module")
def on_two_ranks(job):
    pytest.importorskip("deepspeed")
    folder, flags, monitors = job
    strategies = {"ddp": "--trainer.strategy=ddp"} | {f"zero{n}": zero_config(folder, n) for n in (1, 2, 3)}
    runs = {name: [strategy, *monitors] for name, strategy in strategies.items()}
    for name in ("zero2", "zero3"):  # one batch, so that a rank has none
        noisy = [strategies[name], "--model.lora_dropout=0.3", "--trainer.precision=bf16-mixed"]
        few = [f"--curvature.{each}" for each in ("batches=1", "tolerance=0.5", "time_budget=0.9")]
        runs |= {f"{name}-on": [*noisy, *monitors, *few], f"{name}-off": noisy}
    for name, (stage, config) in VARIANTS.items():
        runs[name] = [strategies[f"zero{stage}"], f"--config={json.dumps(config)}"]
    shares = ["--data.batch_size=1", "--trainer.accumulate_grad_batches=2"]
    run_on_two_ranks([command("sft", "fit", folder / name, *flags, *shares, *own) for name, own in runs.items()])
    return folder


def assert_same_measurements(found, expected, tolerance):
    for key in results(expected):
        is_series = key.startswith(("curvature/", "probes/", "train/")) and "/median/" not in key
        if is_series and not key.endswith(("products", "residual")):
            close = {"abs": 0.01} if key.endswith("share") else {"rel": 0.02 if "critical" in key else tolerance}
            assert series(found, key) == pytest.approx(series(expected, key), **close), key


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_ranks_measure_what_one_does(alone, on_two_ranks, strategy):
    for key in ("lambda_max", "critical_lr", "block_0/share"):
        assert list(series(alone, f"curvature/{key}")) == [0, 4]
    assert list(series(alone, "probes/who/n")) == [0, 2, 4]
    assert results(alone).keys() >= {"curvature/edge", "train/grad_norm", "train/lr"}
    assert_same_measurements(on_two_ranks / strategy, alone, 1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_sharded_vectors_and_muon_under_zero_measure_what_one_process_does(job, on_two_ranks, variant, tmp_path):
    run("sft", "fit", tmp_path, *job[1], f"--config={json.dumps(VARIANTS[variant][1])}", "--data.batch_size=4")
    assert "curvature/critical_lr" in results(tmp_path)
    assert_same_measurements(on_two_ranks / variant, tmp_path, 0.01)


@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_measuring_leaves_no_trace_under_zero_in_bf16_with_dropout(on_two_ranks, strategy):
    on, off = (on_two_ranks / f"{strategy}-{which}" for which in ("on", "off"))
    torch.testing.assert_close(weights(on), weights(off), rtol=0, atol=0)
    assert len(series(on, "curvature/lambda_max")) > 1


def test_linear_attention_is_probed_and_trained_under_zero_3(job, tiny, tmp_path):
    pytest.importorskip("deepspeed")
    flags = [*job[1], *job[2], "--curvature.every_n_steps=0", "--model.name", tiny("qwen3_5_text", 2)]
    run("sft", "fit", tmp_path / "one", *flags, "--data.batch_size=8")
    run_on_two_ranks([command("sft", "fit", tmp_path / "two", *flags, "--data.batch_size=4", zero_config(tmp_path, 3))])
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_the_saved_probes_apply_to_other_rows(alone):
    module, probes = SFT(name=str(alone / "export")), Probes.load(alone / "probes.safetensors")
    other = ProbeSet([module.chat.tokenizer.encode(f"{who} wants rope") for who in ("Alice", "Bob")])
    assert probes.predict(read_states(module, other, probes.layers))["who"][0] == ["alice", "bob"]
    assert all(title in (alone / "report.html").read_text("utf-8") for title in ("Sharpness", "by layer and step"))


def test_the_saved_probes_are_those_of_the_best_export(job, tmp_path):
    best = ["--checkpoint.export=best", "--trainer.val_check_interval=1"]
    best.append("--trainer.callbacks+=tests.watchers.SpoilLastStep")
    cli = run("sft", "fit", tmp_path, *job[1], *job[2], "--curvature.every_n_steps=0", "--data.batch_size=4", *best)
    assert cli.saver.best_step < 4
    data = cli.datamodule.probe_set()
    expected = survey_layers(read_states(SFT(name=str(tmp_path / "export")), data), data, tolerance=1e-4).probes
    found = Probes.load(tmp_path / "probes.safetensors")
    assert torch.cosine_similarity(found.labels["who"].weights, expected.labels["who"].weights, 2).min() > 0.99


def test_a_finished_run_that_resumes_keeps_its_figures(job, alone):
    before = results(alone)
    run("sft", "fit", alone, "--ckpt_path=last")
    exact = {key: value for key, value in before.items() if not key.endswith(("products", "residual"))}
    assert {key: results(alone)[key] for key in exact} == pytest.approx(exact, rel=0.01)


def test_a_spreadsheet_of_labels_reads_like_json(job, alone, tmp_path):
    _, flags, monitors = job
    rows = [
        f"{row['text']};{str(row['label']).upper()}; {row['label_who']};{row['group']}{ending}"
        for row, ending in zip(LABELLED, cycle(["", ".0", ".0e+00"]))
    ]
    (tmp_path / "labels.csv").write_text("\r\n".join(["Text;Label;Label Who;Group_ID", *rows]), "utf-8-sig")
    flags = [*flags, *monitors, "--data.batch_size=4", "--curvature.every_n_steps=0"]
    run("sft", "fit", tmp_path / "run", *flags, f"--data.probe_path={tmp_path / 'labels.csv'}")
    found, expected = ({k: v for k, v in results(each).items() if "probes/" in k} for each in (tmp_path / "run", alone))
    assert found == expected


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--probes.every_n_steps=5", "--data.probe_path"), ("--curvature.memory_gb=0.0001", "Measuring curvature needs")],
)
def test_a_refusal_comes_before_training_and_leaves_no_file(job, tmp_path, flag, message):
    with pytest.raises(InputError, match=message):
        run("sft", "fit", tmp_path, *job[1], "--curvature.every_n_steps=5", flag)
    assert not any(tmp_path.iterdir())


def test_costom_has_both_monitors_by_default(tiny, tmp_path):
    run(
        "costom",
        "fit",
        tmp_path,
        "--model.name",
        tiny(),
        "--model.read_layer=1",
        "--data.builtin_sizes=[48,16,1]",
        "--data.speech_contexts=0",
        "--trainer.max_steps=1",
        "--trainer.limit_val_batches=1",
    )
    keys = {f"probes/{kind}/layer_1/accuracy" for kind in ("belief", "desire", "intention")}
    assert results(tmp_path).keys() >= keys | {"curvature/lambda_max", "probes/belief/control/words"}


def test_measure_gives_the_merged_model_s_eigenvalues_and_a_landscape_that_bends_by_them(alone, tmp_path, write_rows):
    texts = ["Bob wants rope.", "Alice needs the salt and the water.", "Salt."]
    flags = [f"--model.name={alone / 'export'}", f"--data.val_path={write_rows([{'text': each} for each in texts])}"]
    flags += [r"--curvature.parameters=layers\.1\.input_layernorm", "--data.batch_size=1", "--landscape.radius=0.05"]
    CurvatureRecipe.main(["measure", f"--run_dir={tmp_path / 'run'}", *flags, "--landscape.points=3"])

    tokenizer = AutoTokenizer.from_pretrained(alone / "export")
    rows = [torch.tensor([tokenizer.encode(text + tokenizer.eos_token)]) for text in texts]

    def loss(model):
        logits, labels = torch.cat([model(ids).logits[0, :-1] for ids in rows]), torch.cat([ids[0, 1:] for ids in rows])
        return torch.nn.functional.cross_entropy(logits, labels)

    merged, found = (
        AutoPeftModelForCausalLM.from_pretrained(alone / "export").merge_and_unload(),
        results(tmp_path / "run"),
    )
    assert_extremes(
        found, spectrum := dense_eigenvalues(merged, loss, lambda name, _: "layers.1.input_layernorm" in name)
    )
    assert found["curvature/lambda_max_low"] + found["curvature/lambda_max_high"] == pytest.approx(
        2 * float(spectrum[0]), 1e-3
    )
    grid = [float(row["loss"]) for row in csv.DictReader((tmp_path / "run/landscape.csv").read_text().splitlines())]
    assert grid[4] == pytest.approx(loss(merged).item(), rel=1e-5)
    bends = [(grid[4 - step] + grid[4 + step] - 2 * grid[4]) / 0.05**2 for step in (3, 1)]
    assert bends == pytest.approx(spectrum[:2].tolist(), rel=0.03)

    CurvatureRecipe.main(["measure", f"--run_dir={tmp_path / 'again'}", f"--config={tmp_path / 'run/config.yaml'}"])
    assert results(tmp_path / "again") == found

    last_norm = [r"--curvature.parameters=model\.norm", "--landscape.points=0"]  # in which the loss is convex
    CurvatureRecipe.main(["measure", f"--run_dir={tmp_path / 'convex'}", *flags[:2], *last_norm])
    weight = merged.model.norm.weight.requires_grad_()
    at_start = loss(merged)
    [gradient] = torch.autograd.grad(at_start, weight)
    start = weight.data
    for factor in (0.95, 1.05):
        weight.data = start - factor * 2 / results(tmp_path / "convex")["curvature/critical_sharpness"] * gradient
        assert (loss(merged) > at_start) == (factor > 1)


def test_two_models_differ_by_what_each_measures_alone(job, alone, tmp_path):
    flags = [*job[1][:2], r"--curvature.parameters=input_layernorm", "--curvature.top=1", "--landscape.points=0"]
    tuned, base = f"--model.name={alone / 'export'}", job[1][job[1].index("--model.name") + 1]
    CurvatureRecipe.main(["measure", f"--run_dir={tmp_path / 'both'}", *flags, tuned, f"--compare={base}"])
    CurvatureRecipe.main(["measure", f"--run_dir={tmp_path / 'base'}", *flags, f"--model.name={base}"])
    both = results(tmp_path / "both")
    own, other = (np.loadtxt(tmp_path / name / "batches.csv", delimiter=",", skiprows=1) for name in ("both", "base"))
    assert both["compare/curvature/lambda_max"] == results(tmp_path / "base")["curvature/lambda_max"]
    difference = np.average(own[:, 0] - other[:, 0], weights=own[:, 1])
    assert both["minus_compare/lambda_max"] == pytest.approx(difference, rel=1e-3)
    assert both["minus_compare/lambda_max_low"] < difference < both["minus_compare/lambda_max_high"]


def test_a_reference_file_of_the_validation_rows_has_their_critical_rate(job, tmp_path):
    reference = job[1][1].replace("data.val_path", "curvature.reference_path")
    flags = ["--curvature.every_n_steps=9", "--curvature.top=0", "--data.score_trained=true"]
    run("sft", "fit", tmp_path, *job[1], *flags, reference)
    assert series(tmp_path, "curvature/reference/critical_lr") == series(tmp_path, "curvature/critical_lr") != {}


def test_a_run_logs_its_settings_and_its_steps_and_its_report_is_drawn_as_it_goes(job, tmp_path, monkeypatch):
    monkeypatch.setattr(redrawing, "REFRESH_SECONDS", 0)
    drawn = []
    monkeypatch.setattr(SFT, "on_train_end", lambda _: drawn.append((tmp_path / "report.html").read_text("utf-8")))
    flags = ["--model.optimizer=sgd", "--model.lr=0.5", "--trainer.max_steps=2", "--trainer.gradient_clip_val=0"]
    run("sft", "fit", tmp_path, *job[1], *flags)
    assert "has not finished" in drawn[0]
    assert series(tmp_path, "train/lr") == {0: 0.5, 1: 0.5}
    assert min(series(tmp_path, "train/tokens_per_second").values()) > 0
    assert "lr: 0.5" in (tmp_path / "tensorboard/hparams.yaml").read_text()
    assert b"model.lr" in b"".join(path.read_bytes() for path in tmp_path.glob("tensorboard/events*"))
    assert {path.name for path in tmp_path.glob("plots/steps.*")} == {"steps.svg", "steps.pdf"}

    finished = (tmp_path / "report.html").read_text("utf-8")
    CurvatureRecipe.main(["report", f"--run_dir={tmp_path}"])
    assert (tmp_path / "report.html").read_text("utf-8") == finished
    assert "up to step" in (tmp_path / "series.html").read_text("utf-8")
