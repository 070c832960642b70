"""An export or a checkpoint knows its base weights, says the truth about its adapter, and is safe to publish."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from datamodules import InputError
from modules.backbone import Backbone, ModelSource
from modules.backbone.fingerprint import fingerprint_weights
from tests.runs import run, weights

SMALL = ["--data.builtin_sizes=[8,0,0]", "--data.batch_size=2", "--trainer.limit_predict_batches=0"]
SMALL += ["--model.schedule=constant", "--model.warmup=0"]


def fit(folder, *flags, steps=1):
    return run("sft", "fit", folder, *SMALL, f"--trainer.max_steps={steps}", *flags)


def change_a_weight(model_folder):
    stored = load_file(model_folder / "model.safetensors")
    stored["model.layers.1.mlp.up_proj.weight"][5, 7] += 0.01
    save_file(stored, model_folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def home(tiny, tmp_path, monkeypatch):
    """A home folder with project/base, and project/run, a run of rank 4 on it."""
    home = tmp_path / "home/alice"
    monkeypatch.setenv("HOME", str(home))
    shutil.copytree(tiny(depth=2), home / "project/base")
    fit(home / "project/run", "--model.name=~/project/base", "--model.lora_rank=4", "--model.lora_dropout=0.1")
    return home


def test_the_fingerprint_depends_on_the_weights_and_not_on_how_they_are_stored(tiny, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny()).bfloat16()
    model.save_pretrained(tmp_path / "narrow")
    model.float().save_pretrained(tmp_path / "wide", max_shard_size="50KB")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    files = [[tmp_path / "narrow/model.safetensors"], [tmp_path / "pytorch_model.bin"]]
    files.append(list(tmp_path.glob("wide/*.safetensors")))
    assert len(files[2]) > 1 == len({fingerprint_weights(each) for each in files})
    assert fingerprint_weights(files[0]) != ModelSource(tiny()).fingerprint


def test_changed_base_weights_are_refused_by_the_export_and_by_a_resume(home, tmp_path):
    change_a_weight(home / "project/base")
    with pytest.raises(InputError, match=r"are not those that .*export was trained on"):
        fit(tmp_path / "further", "--model.name", home / "project/run/export")
    with pytest.raises(InputError, match="are not those that the checkpoint was trained on"):
        fit(home / "project/run", "--ckpt_path=last", steps=2)


def test_no_export_holds_the_home_folder(home, tmp_path):
    fit(tmp_path / "outside", "--model.name", home / "project/base")
    fit(home / "full", "--model.name", home / "project/base", "--model.tuning=full")
    for folder in (home / "project/run", tmp_path / "outside", home / "full"):
        assert not [path.name for path in (folder / "export").iterdir() if b"alice" in path.read_bytes()]


def test_an_export_finds_its_local_base_after_either_has_moved(home, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(home / "project/base")
    ids = torch.arange(20)[None]
    expected = PeftModel.from_pretrained(base, home / "project/run/export")(ids).logits
    alone = shutil.copytree(home / "project/run/export", tmp_path / "alone")
    torch.testing.assert_close(Backbone.of(ModelSource(str(alone)), torch.float32).model(ids).logits, expected)
    together = Path(shutil.move(home / "project", tmp_path / "moved")) / "run/export"
    torch.testing.assert_close(Backbone.of(ModelSource(str(together)), torch.float32).model(ids).logits, expected)
    with pytest.raises(InputError, match=r"is not at ~/project/base\. Set base_model_name_or_path"):
        ModelSource(str(alone))


def test_an_adapter_flag_that_cannot_take_effect_is_refused_and_the_config_has_the_truth(home, tmp_path):
    export = f"--model.name={home}/project/run/export"
    for flag in ("lora_rank=64", "lora_rank=16", "lora_alpha=8", "lora_dropout=0"):
        with pytest.raises(InputError, match=f"Drop --model.{flag.partition('=')[0]}"):
            fit(tmp_path / "run", export, f"--model.{flag}")
    with pytest.raises(InputError, match="there is no adapter"):
        fit(tmp_path / "run", f"--model.name={home}/project/base", "--model.tuning=full", "--model.lora_rank=64")
    with pytest.raises(InputError, match="has no revisions"):
        fit(tmp_path / "run", export, "--model.revision=main")
    fit(tmp_path / "run", export)
    recorded = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["model"]
    assert [recorded[f"lora_{name}"] for name in ("rank", "alpha", "dropout")] == [4, 32, 0.1]


def test_a_run_of_the_first_release_resumes_although_it_recorded_flags_that_it_ignored(home, tmp_path):
    export, old = f"--model.name={home}/project/run/export", tmp_path / "old"
    fit(tmp_path / "unbroken", export, steps=2)
    fit(old, export)
    ignored = {"lora_rank": 64, "lora_dropout": 0.0}
    config, checkpoint = yaml.safe_load((old / "config.yaml").read_text()), torch.load(old / "checkpoints/last.ckpt")
    for settings in (config["model"], checkpoint["hyper_parameters"]):
        settings |= ignored
        for added in ("lora_targets", "revision", "use_kernels"):
            settings.pop(added, None)
    del checkpoint["glassfit"]["fingerprint"]
    checkpoint["glassfit"]["lora_rank"] = 64
    (old / "config.yaml").write_text(yaml.safe_dump(config))
    torch.save(checkpoint, old / "checkpoints/last.ckpt")
    (home / "project/run/export/glassfit.json").write_text(json.dumps({"format_version": 1, "recipe": "sft"}))
    fit(old, "--ckpt_path=last", steps=2)
    torch.testing.assert_close(weights(old), weights(tmp_path / "unbroken"), rtol=0, atol=0)
