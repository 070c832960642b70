"""Every way of dividing a global batch of 6, over two epochs of a set that 6 does not divide, against one process."""

import itertools
import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from datamodules.batching import Packer
from recipes.sft import SFTRecipe
from tests.processes import run_on_two_ranks
from tests.runs import UNWATCHED, assert_same_run, command, results, run, series, uneven_files, weights, zero_config

pytest.importorskip("deepspeed")

SFT = ["sft", "--data.max_new_tokens=3"]
COSTOM = ["costom", "--model.read_layer=0", "--data.speech_contexts=0", *UNWATCHED]
SGD = ["--model.optimizer=sgd", "--model.lr=0.1", "--trainer.gradient_clip_val=0"]  # Adam and clipping hide a scale
ADAMW = ["--model.optimizer=adamw", "--model.lr=0.002", "--model.weight_decay=0.1", "--trainer.gradient_clip_val=0.5"]
JOBS = {
    "sft-sgd": [*SFT, *SGD],
    "sft-adamw": [*SFT, *ADAMW],
    "costom-sgd": [*COSTOM, *SGD, "--model.turns=1", "--data.speech_contexts=2"],
    "costom-adamw": [*COSTOM, *ADAMW],
    "full": [*SFT, *SGD, "--model.tuning=full", "--model.gradient_checkpointing=true"],
    "checkpointed": [*COSTOM, *SGD, "--model.gradient_checkpointing=true"],
    "muon": [*COSTOM, "--model.lr=0.002"],
    "bf16": [*SFT, *ADAMW, "--trainer.precision=bf16-mixed"],
    "best": [
        *SFT,
        *ADAMW,
        '--trainer.callbacks=[{"class_path": "tests.watchers.SpoilLastEpoch"}]',
        "--checkpoint.export=best",
        "--trainer.val_check_interval=0.34",
    ],
}
MAIN = ("sft-sgd", "sft-adamw", "costom-sgd", "costom-adamw")
STRATEGIES = ("ddp", "zero1", "zero2", "zero3")
EXACT = [
    *((job, strategy) for job in MAIN for strategy in STRATEGIES),
    *(("full", strategy) for strategy in STRATEGIES),
    ("checkpointed", "zero3"),
    ("sft-adamw", "offload2"),
    ("sft-adamw", "offload3"),
    ("sft-adamw", "subgroups"),
]
ROUNDED = [
    ("muon", "zero2"),
    ("muon", "zero3"),
    ("muon", "subgroups"),
    ("bf16", "ddp"),
    ("bf16", "zero2"),
    ("bf16", "zero3"),
]


def twin_files(folder):
    """The flags for 7, 3 and 5 pairs of twins. Some are stories, and one question in three has no choices."""
    rows = []
    for number, missed in itertools.product(range(15), (True, False)):
        turns = [f"Ana: {number} lake.", "Bo: (leaves)", "Ana: hill.", "Bo: So."]
        turns = turns if missed else [turns[0], turns[2], turns[1], turns[3]]
        question = {"question": "Where?", "answer": "lake" if missed else "hill", "false_belief": missed}
        question |= {"choices": ["hill", "lake"]} if number % 3 else {}
        dialogue = turns if number % 4 else [" ".join(turns)]
        rows.append({"dialogue": dialogue, "questions": [question], "conversation": number})
    (folder / "twins.json").write_text(json.dumps(rows))
    (folder / "split.json").write_text(json.dumps({"train": [*range(7)], "valid": [7, 8, 9], "test": [*range(10, 15)]}))
    files = [f"--data.path={folder / 'twins.json'}", f"--data.split_path={folder / 'split.json'}"]
    return ["--data.source=jsonl", *files, "--data.control_conversations=2", "--data.max_new_tokens=3"]


@pytest.fixture(scope="module")
def fit(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("strategies")

    data = {"sft": uneven_files(folder), "costom": twin_files(folder)}

    def arguments(job, name, *flags, subcommand="fit"):
        recipe, *own = JOBS[job]
        common = [*data[recipe], "--model.name", tiny(depth=2), "--trainer.max_epochs=2"]
        if subcommand != "fit":  # training's flags are accepted as repeats of a run's configuration
            common.insert(0, f"--config={folder / job}/alone/config.yaml")
        return recipe, subcommand, folder / job / name, *common, *own, *flags

    return folder, arguments


@pytest.fixture(scope="module")
def alone(fit):
    return {job: run(*fit[1](job, "alone", "--data.batch_size=6")) for job in JOBS}


@pytest.fixture(scope="module")
def runs(fit, alone):
    folder, arguments = fit
    cpu = {"device": "cpu"}
    strategies = {
        "ddp": "--trainer.strategy=ddp",
        "zero1": "--trainer.strategy=deepspeed_stage_1",
        "zero2": "--trainer.strategy=deepspeed_stage_2",
        "zero3": zero_config(folder, 3),
        "subgroups": zero_config(
            folder, 3, sub_group_size=0, stage3_max_live_parameters=0, stage3_max_reuse_distance=0
        ),
        "offload2": "--trainer.strategy=deepspeed_stage_2_offload",
        "offload3": zero_config(folder, 3, offload_optimizer=cpu, offload_param=cpu),
    }
    shares = ["--data.batch_size=1", "--trainer.accumulate_grad_batches=3"]
    commands = [command(*arguments(job, name, strategies[name], *shares)) for job, name in EXACT + ROUNDED]
    commands.append(command(*arguments("best", "zero3", strategies["zero3"], "--data.batch_size=3")))
    for job in ("sft-sgd", "costom-sgd", "full"):
        for name in ("zero2", "zero3"):
            flags = [f"--ckpt_path={folder / job / 'alone/checkpoints/last.ckpt'}", "--data.batch_size=2"]
            commands.append(command(*arguments(job, f"test-{name}", strategies[name], *flags, subcommand="test")))
    (folder / "output.txt").write_text(run_on_two_ranks(commands))
    return folder


@pytest.mark.parametrize("job", MAIN)
def test_accumulation_and_the_flat_layout_agree_with_one_batch(fit, alone, job):
    folder, arguments = fit
    run(*arguments(job, "parts", "--data.batch_size=2", "--trainer.accumulate_grad_batches=3", "--data.layout=flat"))
    assert_same_run(folder / job / "parts", folder / job / "alone")
    moved = [weight.abs().max() for name, weight in weights(folder / job / "alone").items() if "lora_B" in name]
    assert max(moved) > 30 * 1e-4  # or the tolerance would pass anything


@pytest.mark.parametrize(("job", "strategy"), EXACT)
def test_two_ranks_agree_with_one_process(runs, job, strategy):
    assert_same_run(runs / job / strategy, runs / job / "alone")


@pytest.mark.parametrize(("job", "strategy"), ROUNDED)
def test_runs_that_round_to_bf16_agree_roughly(runs, job, strategy):
    found, expected = runs / job / strategy, runs / job / "alone"
    assert series(found) == pytest.approx(series(expected), abs=0.02)
    own, other = (torch.cat([w.flatten() for n, w in weights(f).items() if "lora_B" in n]) for f in (found, expected))
    assert (own - other).norm() < 0.15 * other.norm()


def test_the_best_checkpoint_is_exported_and_tested_under_zero_3(fit, runs):
    found = runs / "best/zero3"
    losses = list(series(found, "val/loss").values())
    assert results(found)["val/loss"] == min(losses) < losses[-1]
    for subcommand, key in {"validate": "val/loss", "test": "test/loss"}.items():
        flags = ["--model.name", found / "export", "--trainer.callbacks=null"]
        again = run(*fit[1]("best", subcommand, *flags, subcommand=subcommand))
        assert results(found)[key] == pytest.approx(results(again.folder.path)[key], abs=1e-4)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_evaluation_counts_each_row_once(runs, strategy):
    found = results(runs / "sft-sgd" / strategy)
    assert (found["val/examples"], found["data/val/seen_prompts"]) == (4, 1)  # one of the 5 prompts is trained on
    assert found["test/examples"] == 7
    assert found["test/tokens"] == found["data/test/trained_tokens"]
    assert results(runs / "costom-sgd" / strategy)["test/n"] == 2 * 5


@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
@pytest.mark.parametrize("job", ["sft-sgd", "costom-sgd", "full"])
def test_deepspeed_scores_a_checkpoint_without_training(runs, job, strategy):
    expected = {name: value for name, value in results(runs / job / "alone").items() if name.startswith("test/")}
    found = results(runs / job / f"test-{strategy}")
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("job", ["sft-sgd", "full"])
@torch.no_grad()
def test_plain_libraries_load_each_export_and_give_the_trained_logits(runs, alone, job, strategy):
    folder = runs / job / strategy
    rows, [slots] = Packer().pack([range(10, 30)])
    expected = alone[job].model.backbone.eval().logits(rows, torch.tensor(slots))
    SFTRecipe.main(["export", f"--run_dir={folder}", "--merge=true"])
    kind = AutoModelForCausalLM if job == "full" else AutoPeftModelForCausalLM
    for model in (kind.from_pretrained(folder / "export"), AutoModelForCausalLM.from_pretrained(folder / "export-1")):
        torch.testing.assert_close(model(rows.input_ids).logits[0], expected, rtol=0, atol=1e-3)
    assert not (folder / "export-1/adapter_config.json").exists()


def test_ranks_print_no_warnings_and_the_first_alone_speaks(runs):
    output = (runs / "output.txt").read_text()
    assert "site-packages" not in output
    assert output.count("Report: ") == output.count("Run folder: ") == len(EXACT + ROUNDED) + 7


def test_zero_3_shards_the_model_as_it_loads(tiny, tmp_path):
    watcher = {"class_path": "tests.watchers.HeldAtLoad", "init_args": {"folder": str(tmp_path)}}
    flags = ["--model.name", tiny(), zero_config(tmp_path, 3), f"--trainer.callbacks={json.dumps([watcher])}"]
    run_on_two_ranks([command("sft", "validate", tmp_path / "run", *flags)])
    whole = AutoModelForCausalLM.from_pretrained(tiny()).num_parameters()
    assert [int((tmp_path / f"held-{rank}").read_text()) for rank in (0, 1)] == [whole // 2] * 2
