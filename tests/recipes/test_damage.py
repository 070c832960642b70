"""Stored files that were damaged on their way, or that belong to another model."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from datamodules import InputError
from tests.runs import run

SMALL = ["--data.builtin_sizes=[16,0,1]", "--data.max_new_tokens=1", "--trainer.max_steps=1"]


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    return run("sft", "fit", tmp_path_factory.mktemp("finished"), "--model.name", tiny(), *SMALL).folder.path


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def blot(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 16] = bytes(16)
    path.write_bytes(content)


def flip_a_bit_of_a_weight(path):
    content, weights = bytearray(path.read_bytes()), load_file(path.parents[1] / "export/adapter_model.safetensors")
    content[content.index(weights[min(weights)].numpy().tobytes()) + 2] ^= 1
    path.write_bytes(content)


def lose_a_tensor(path):
    weights = {name: weight.clone() for name, weight in sorted(load_file(path).items())[:-2]}
    save_file(weights, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("checkpoints/last.ckpt", halve),
        ("checkpoints/last.ckpt", flip_a_bit_of_a_weight),
        ("run.json", halve),
        ("config.yaml", blot),
        ("metrics.csv", lambda path: path.write_text("step,train/loss\n0,\x00\n")),
    ],
)
def test_a_run_does_not_resume_from_a_damaged_file(folder, name, spoil):
    spoil(folder / name)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        run("sft", "fit", folder, "--ckpt_path=last")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(halve, "Cannot load the model"), (lose_a_tensor, "are damaged"), (lambda path: path.unlink(), "lacks its")],
)
def test_a_damaged_adapter_is_refused(folder, tmp_path, spoil, message):
    spoil(folder / "export/adapter_model.safetensors")
    with pytest.raises(InputError, match=message):
        run("sft", "test", tmp_path / "test", "--model.name", folder / "export", SMALL[0])


@pytest.mark.parametrize(("other", "message"), [("gpt2", "Cannot load the model"), ("qwen3_5_text", "another model's")])
def test_an_adapter_is_refused_on_a_model_of_another_shape(folder, tiny, tmp_path, other, message):
    path = folder / "export/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": tiny(other)}))
    (folder / "export/glassfit.json").unlink()  # or its fingerprint would refuse the model first
    with pytest.raises(InputError, match=message):
        run("sft", "test", tmp_path / "test", "--model.name", folder / "export", SMALL[0])


@pytest.mark.parametrize("recipe", ["sft", "reward"])
def test_a_missing_weight_is_not_drawn_at_random(tiny, tmp_path, recipe):
    lose_a_tensor(shutil.copytree(tiny(), tmp_path / "model") / "model.safetensors")
    with pytest.raises(InputError, match=r"layers\.3\.self_attn\.v_proj\.weight is missing"):
        run(recipe, "fit", tmp_path / "run", "--model.name", tmp_path / "model")


def test_a_checkpoint_is_refused_for_another_model(finished, tiny, tmp_path):
    with pytest.raises(InputError, match=r"The checkpoint has base .*llama.*, not .*qwen3"):
        run("sft", "test", tmp_path, "--ckpt_path", finished / "checkpoints/last.ckpt", "--model.name", tiny("qwen3"))
