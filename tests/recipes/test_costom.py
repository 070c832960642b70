import csv
import re
from collections import Counter
from statistics import fmean

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from datamodules.batching import Packer
from datamodules.tom import ToMDataModule
from recipes.costom import CoSToMRecipe
from recipes.runtime.arguments import find_presets
from tests.runs import UNWATCHED, assert_same_run, predictions, results, weights

SMALL = [
    "--data.builtin_sizes=[7,2,4]",
    "--data.speech_contexts=2",
    "--model.read_layer=1",
    "--trainer.accelerator=cpu",
    *UNWATCHED,
]


def run(subcommand, folder, *flags):
    return CoSToMRecipe([subcommand, f"--run_dir={folder}", *map(str, flags)])


@pytest.fixture(scope="module")
def fitted(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    return folder, run("fit", folder, *SMALL, "--model.name", tiny(), "--model.lr=0.01")


def test_fit_fills_the_run_folder(fitted):
    folder, _ = fitted
    names = {"config.yaml", "run.json", "results.json", "metrics.csv", "report.html", "predictions.jsonl"}
    assert {path.name for path in folder.iterdir()} == names | {
        "checkpoints",
        "export",
        "plots",
        "tensorboard",
        "trained_rows",
        ".lock",
    }
    figures = ("accuracy", "control/majority", "control/untrained", "control/swapped")
    keys = {f"test/{kind}{figure}" for kind in ("", "belief/", "desire/", "intention/") for figure in figures}
    keys |= {f"test/speech/{side}{name}" for side in ("", "control/") for name in ("answer_like", "on_topic")}
    keys |= {"test/belief_pairs/accuracy", "test/belief_pairs/control/words", "test/next_turn/accuracy"}
    assert results(folder).keys() >= keys | {"val/loss", "test/false_belief/accuracy", "test/speech/kl"}
    assert "Sample turns" in (folder / "report.html").read_text("utf-8")
    assert not {"run_dir", "ckpt_path"} & yaml.safe_load((folder / "config.yaml").read_text()).keys()
    with (folder / "metrics.csv").open() as file:
        assert sum(bool(row["train/loss"]) for row in csv.DictReader(file)) == 7
    assert "synthetic" in (folder / "report.html").read_text("utf-8")
    assert all(
        "lora_" in name for name in torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["state_dict"]
    )


def test_the_accuracy_is_that_of_the_written_predictions(fitted):
    records, figures = [row for row in predictions(fitted[0]) if row["tier"] == "main"], results(fitted[0])
    assert figures["test/n"] == len(records)
    assert figures["test/accuracy"] == pytest.approx(fmean(r["prediction"] == r["answer"] for r in records))
    assert figures["test/control/swapped"] == pytest.approx(
        fmean(r["controls"]["swapped"] == r["answer"] for r in records)
    )


def test_the_controls_that_run_the_model_answer_a_sample_as_they_would_all(fitted, tmp_path):
    flags = ["--model.name", fitted[0] / "export", "--data.control_conversations=3", "--data.batch_size=2"]
    run("test", tmp_path, *flags, "--data.speech_contexts=0")
    pairs = zip(predictions(tmp_path), predictions(fitted[0]), strict=True)
    sampled = [(own, whole) for own, whole in pairs if "swapped" in own["controls"]]
    assert len({own["conversation"] for own, _ in sampled}) == 3
    assert all(own == whole for own, whole in sampled)
    assert results(tmp_path)["test/control/untrained_n"] == sum(own["tier"] == "main" for own, _ in sampled)


def test_bigtom_has_one_split_by_template_alone_and_beside_the_dialogues(chat, public_data):
    alone, mixed = (
        ToMDataModule(chat, source, str(public_data / "bigtom"), builtin_sizes=(2, 2, 2)).scenes
        for source in ("bigtom", "builtin+bigtom")
    )
    for split, templates in {"train": 140, "val": 20, "test": 40}.items():
        assert Counter(Counter(scene.conversation for scene in alone[split]).values()) == {2: templates}
        stories = [scene.turns for scene in mixed[split] if scene.questions[0].tier == "bigtom"]
        assert stories == [scene.turns for scene in alone[split]]
    unaware, aware = (scene for scenes in alone.values() for scene in scenes if scene.conversation == "0")
    assert "does not see" in unaware.dialogue and unaware.questions[0].false_belief
    assert ("oat" in unaware.questions[0].answer, "almond" in aware.questions[0].answer) == (True, True)


def test_only_encoder_adapters_up_to_the_read_layer_change(any_model, tmp_path):
    flags = ["--model.name", any_model, "--data.builtin_sizes=[3,0,0]", "--model.weight_decay=0.1"]
    trained = run("fit", tmp_path, *SMALL, *flags).model.backbone.model.state_dict()
    base = {name.replace(".base_layer", ""): weight for name, weight in trained.items() if "lora_" not in name}
    torch.testing.assert_close(base, AutoModelForCausalLM.from_pretrained(any_model).state_dict(), rtol=0, atol=0)
    assert {re.search(r"\.(\d+)\.", name)[1] for name in trained if "lora_" in name} == {"0", "1"}
    assert all(weight.any() for name, weight in trained.items() if "lora_B" in name)


@torch.no_grad()
def test_plain_peft_loads_the_export(fitted):
    folder, recipe = fitted
    rows, [slots] = Packer().pack([range(10, 30)])
    expected = recipe.model.backbone.eval().logits(rows, torch.tensor(slots))
    torch.testing.assert_close(
        AutoPeftModelForCausalLM.from_pretrained(folder / "export")(rows.input_ids).logits[0], expected
    )


def test_the_saved_configuration_repeats_the_run(fitted, tmp_path):
    run("fit", tmp_path, "--config", fitted[0] / "config.yaml")
    assert results(tmp_path) == results(fitted[0])
    torch.testing.assert_close(weights(tmp_path), weights(fitted[0]), rtol=0, atol=0)


def test_an_export_and_a_checkpoint_score_as_the_run_did(fitted, tmp_path):
    folder, _ = fitted
    run("test", tmp_path / "export", SMALL[0], "--model.name", folder / "export")
    run("validate", tmp_path / "checkpoint", SMALL[0], "--ckpt_path", folder / "checkpoints/last.ckpt")
    assert predictions(tmp_path / "export") == predictions(folder)
    assert results(tmp_path / "checkpoint")["val/loss"] == pytest.approx(results(folder)["val/loss"])
    assert "val/control/swapped" in results(tmp_path / "checkpoint")


def test_a_bridge_learns_to_carry_what_the_controls_cannot_know(tiny, write_rows, tmp_path):
    items = ("water", "rope", "salt")
    rows = [
        {
            "dialogue": [f"Bob: {n}.", f"Alice: I need {items[n % 3]}."],
            "questions": [{"question": "What?", "answer": items[n % 3], "choices": items}],
        }
        for n in range(90)
    ]
    flags = ["--data.source=jsonl", "--data.path", write_rows(rows), "--data.batch_size=8", "--trainer.max_epochs=24"]
    flags.append("--model.anchor=0")
    run(
        "fit",
        tmp_path / "run",
        *SMALL[1:],
        "--model.name",
        tiny(),
        "--model.lr=0.01",
        "--model.optimizer=adamw",
        *flags,
    )
    found = results(tmp_path / "run")
    assert found["test/accuracy"] >= 0.9
    assert max(found[f"test/control/{name}"] for name in ("majority", "untrained", "swapped")) <= 0.6


@pytest.mark.parametrize("steps", [3, 4])  # within an epoch, and at its end
def test_a_resumed_run_equals_an_unbroken_one(tiny, tmp_path, steps):
    flags = [*SMALL, "--model.name", tiny("gpt2"), "--model.lora_dropout=0.2", "--model.schedule=constant"]
    flags += [
        "--model.warmup=0",
        "--trainer.max_epochs=2",
        "--trainer.accumulate_grad_batches=2",
        "--data.builtin_sizes=[7,1,1]",
    ]
    run("fit", tmp_path / "whole", *flags)
    run("fit", tmp_path / "broken", *flags, f"--trainer.max_steps={steps}")
    run("fit", tmp_path / "broken", "--ckpt_path=last", "--trainer.max_steps=-1")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    whole, broken = (
        [row["train/loss"] for row in csv.DictReader((tmp_path / name / "metrics.csv").read_text().splitlines())]
        for name in ("whole", "broken")
    )
    assert list(filter(None, broken)) == list(filter(None, whole))


def test_a_run_that_crashed_resumes_under_the_default_schedule(fitted, tmp_path, monkeypatch):
    def crash(module, batch, index):
        if index == 5:
            raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("modules.costom.CoSToM.on_train_batch_start", crash)
        run("fit", tmp_path, "--config", fitted[0] / "config.yaml", "--checkpoint.every_n_steps=2")
    run("fit", tmp_path, "--ckpt_path=last")
    assert_same_run(tmp_path, fitted[0])


def test_predict_answers_from_flags_and_keeps_users_text_as_text(fitted, tmp_path, capsys):
    turn, question = "Ana: <script>alert(1)</script>", "Why [/b]: so?"
    flags = ["--dialogue", f"{turn} | Bo: 1|2", "--question", question, "--choices", "yes", "2"]
    run("predict", tmp_path, "--model.name", fitted[0] / "export", *flags)
    [record] = predictions(tmp_path)
    assert (record["question"], record["turns"]) == (question, 2)
    assert record["prediction"] in {"yes", "2"}
    assert question in capsys.readouterr().out
    assert "Ana: &lt;script&gt;" in (tmp_path / "report.html").read_text("utf-8")


def test_predict_answers_every_row_of_a_file_without_answers(fitted, write_rows, tmp_path):
    path = write_rows({"dialogue": [f"Ana: {n}"], "questions": [{"question": f"Why {n}?"}]} for n in range(3))
    run("predict", tmp_path / "run", "--model.name", fitted[0] / "export", "--data.source=jsonl", "--data.path", path)
    assert [record["question"] for record in predictions(tmp_path / "run")] == ["Why 0?", "Why 1?", "Why 2?"]


@pytest.mark.parametrize("preset", find_presets("costom"))
def test_every_preset_trains_at_a_tiny_size(preset, tiny, tmp_path):
    flags = ["--model.name", tiny(), "--model.tuning=lora", "--data.source=builtin", "--trainer.max_epochs=1", *SMALL]
    recipe = run("fit", tmp_path, *flags, "--data.builtin_sizes=[2,1,1]", "--model.write_layer=0", "--preset", preset)
    stated = yaml.safe_load(find_presets("costom")[preset].read_text())["model"]
    shared = stated.keys() & {"lr", "anchor", "turns"}
    assert {name: recipe.model.hparams[name] for name in shared} == {name: stated[name] for name in shared} != {}
    assert any(weight.any() for name, weight in weights(tmp_path).items() if "lora_B" in name)
