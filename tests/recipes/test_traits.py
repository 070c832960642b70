"""`--traits.*` and `--model.anchor` in training, against plain transformers and PEFT."""

import json
import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules import InputError
from datamodules.traits import neutral_prompts
from modules.backbone.generation import choose_greedily
from recipes.compare import CompareRecipe
from tests.processes import run_on_two_ranks
from tests.runs import UNWATCHED, command, results, run, series, uneven_files, weights, zero_config
from tests.traits import LAYER, layer_states, save_vector

PROMPTS = ["Bob needs the water.", "Alice wants rope.", "Who has the salt?", "Rope."]


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traits")
    vector = save_vector(folder / "rude.safetensors", tiny(depth=2))
    (folder / "prompts.json").write_text(json.dumps([{"text": text} for text in PROMPTS]))
    flags = [*uneven_files(folder), "--model.name", tiny(depth=2), "--model.lr=0.01", "--model.schedule=constant"]
    flags += ["--model.warmup=0", "--trainer.limit_predict_batches=0", "--data.batch_size=4"]
    watching = [f"--traits.paths=[{folder / 'rude.safetensors'}]", "--traits.every_n_steps=2"]
    watching += [f"--traits.prompts_path={folder / 'prompts.json'}", "--traits.label.pattern=e"]
    return folder, flags, [*watching, "--traits.max_new_tokens=3"], vector


@pytest.fixture(scope="module")
def guarded(job):
    folder, flags, watching, _ = job
    return run("sft", "fit", folder / "guarded", *flags, *watching, *GUARDS).folder.path


GUARDS = ["--traits.prevent=2", "--model.anchor=3"]


def test_by_default_the_model_s_own_replies_are_read(job, tiny, tmp_path, monkeypatch):
    _, flags, watching, vector = job
    monkeypatch.setattr("callbacks.traits.Sampler", lambda *_: choose_greedily)
    run("sft", "fit", tmp_path, *flags, *watching, "--trainer.max_steps=0")
    model, tokenizer = (kind.from_pretrained(tiny(depth=2)) for kind in (AutoModelForCausalLM, AutoTokenizer))
    means = []
    for ids in map(tokenizer.encode, PROMPTS):
        whole = model.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0].tolist()
        means.append(layer_states(model, whole)[len(ids) :].mean(0))
    expected = torch.stack(means).mean(0) @ vector / vector.square().sum()
    assert results(tmp_path)["traits/rude/projection"] == pytest.approx(expected.item(), rel=1e-3)


def test_the_shift_is_the_export_s_in_units_of_the_spread_between_prompts(job, tiny, tmp_path):
    guarded = run("sft", "fit", tmp_path, *job[1], *job[2], *GUARDS, "--traits.read=prompt").folder.path
    tokenizer = AutoTokenizer.from_pretrained(tiny(depth=2))
    models = (
        AutoModelForCausalLM.from_pretrained(tiny(depth=2)),
        AutoPeftModelForCausalLM.from_pretrained(guarded / "export"),
    )
    before, after = (
        torch.stack([layer_states(model, tokenizer.encode(text))[-1] for text in PROMPTS]) @ job[3] for model in models
    )
    shifts = series(guarded, "traits/rude/shift")
    assert list(shifts) == [0, 2, 4] and shifts[0] == 0
    assert shifts[4] == pytest.approx(((after - before).mean() / before.std()).item(), rel=1e-3)
    assert results(guarded)["traits/behaviour/n"] == len(PROMPTS)
    assert "states and behaviour" in (guarded / "report.html").read_text()


def test_the_monitor_leaves_no_trace(job, tmp_path):
    _, flags, watching, _ = job
    for name, own in {"on": watching, "off": []}.items():
        run("sft", "fit", tmp_path / name, *flags, *own, "--model.lora_dropout=0.3")
    torch.testing.assert_close(weights(tmp_path / "on"), weights(tmp_path / "off"), rtol=0, atol=0)


def test_the_vector_is_added_in_training_and_not_in_validation(job, tiny, write_rows, tmp_path):
    folder, *_, vector = job
    rows = [f"--data.{flag}={write_rows([{'text': PROMPTS[0]}])}" for flag in ("path", "val_path")]
    flags = [f"--traits.paths=[{folder / 'rude.safetensors'}]", "--traits.prevent=2", "--data.score_trained=true"]
    run("sft", "fit", tmp_path / "run", "--model.name", tiny(depth=2), *rows, *flags, "--model.lr=0")
    model, tokenizer = (kind.from_pretrained(tiny(depth=2)) for kind in (AutoModelForCausalLM, AutoTokenizer))
    ids = torch.tensor([tokenizer.encode(PROMPTS[0] + tokenizer.eos_token)])
    assert results(tmp_path / "run")["val/loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-5)
    model.model.layers[LAYER].register_forward_hook(lambda _, __, states: states + 2 * vector)
    assert results(tmp_path / "run")["train/loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-5)


def test_the_anchor_is_the_kl_divergence_on_a_step_s_neutral_replies(job, tiny, tmp_path):
    _, flags, *_ = job
    for steps in (1, 2):
        run("sft", "fit", tmp_path / str(steps), *flags, "--model.anchor=3", f"--trainer.max_steps={steps}")
    run("sft", "fit", tmp_path / "plain", *flags, "--trainer.max_steps=2")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "1/export")
    tuned = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "1/export")
    divergences = []
    for row in neutral_prompts("train")[4:8]:
        prompt = tokenizer.apply_chat_template(row.asked, add_generation_prompt=True, tokenize=False)
        ids = torch.tensor([tokenizer.encode(prompt + row.completion, add_special_tokens=False)])
        start = len(tokenizer.encode(prompt, add_special_tokens=False)) - 1
        with tuned.disable_adapter():
            before = tuned(ids).logits[0, start:].log_softmax(1)
        divergences.append((before.exp() * (before - tuned(ids).logits[0, start:].log_softmax(1))).sum(1))
    expected = torch.cat(divergences).mean().item()
    found = results(tmp_path / "2")
    assert found["train/anchor"] == pytest.approx(expected, rel=0.02)
    assert found["train/loss"] - results(tmp_path / "plain")["train/loss"] == pytest.approx(3 * expected, rel=0.05)


def assert_same_training(found, expected, tolerance):
    torch.testing.assert_close(weights(found), weights(expected), rtol=0, atol=tolerance)
    for key in ("traits/rude/shift", "traits/rude/control/random", "traits/behaviour/rate"):
        assert series(found, key) == pytest.approx(series(expected, key), abs=0.01), key


def test_checkpointing_and_resuming_change_nothing(job, guarded, tmp_path):
    _, flags, watching, _ = job
    own = ["--model.gradient_checkpointing=true", "--trainer.max_steps=2"]
    run("sft", "fit", tmp_path, *flags, *watching, *GUARDS, *own)
    with pytest.raises(InputError, match=r"--traits\.prevent 2"):
        run("sft", "fit", tmp_path, "--ckpt_path=last", "--traits.prevent=0")
    other = save_vector(tmp_path / "other.safetensors", flags[flags.index("--model.name") + 1], seed=1)
    with pytest.raises(InputError, match="other vectors"):
        run("sft", "fit", tmp_path, "--ckpt_path=last", f"--traits.paths=[{tmp_path / 'other.safetensors'}]")
    assert not other.equal(job[3])
    run("sft", "fit", tmp_path, "--ckpt_path=last", "--trainer.max_steps=4")
    assert_same_training(tmp_path, guarded, 1e-5)
    with pytest.warns(UserWarning, match="no shift"):
        run("sft", "fit", tmp_path, "--ckpt_path=last", "--trainer.max_steps=5", "--traits.label.pattern=^")
    assert "traits/rude/shift" not in results(tmp_path)
    assert "states and behaviour" not in (tmp_path / "report.html").read_text()


def test_zero_on_two_ranks_trains_and_measures_as_one_process_does(job, guarded):
    pytest.importorskip("deepspeed")
    folder, flags, watching, _ = job
    shares = ["--data.batch_size=1", "--trainer.accumulate_grad_batches=2", "--model.gradient_checkpointing=true"]
    own = [*flags, *watching, *GUARDS, *shares]
    run_on_two_ranks([command("sft", "fit", folder / f"zero{n}", *own, zero_config(folder, n)) for n in (2, 3)])
    for stage in (2, 3):
        assert_same_training(folder / f"zero{stage}", guarded, 1e-3)


@pytest.mark.parametrize(
    ("recipe", "own"),
    [
        ("reward", []),
        ("costom", [*UNWATCHED, "--data.max_new_tokens=1"]),
        ("ppo", ["--model.reward=tests.rewards:spaces", "--data.max_new_tokens=3", "--model.tuning=full"]),
    ],
)
def test_other_recipes_are_watched_and_steered(job, tiny, tmp_path, recipe, own):
    flags = ["--model.name", tiny(depth=2), "--data.builtin_sizes=[4,2,0]", "--trainer.max_steps=2", *own]
    flags += [f"--traits.paths=[{job[0] / 'rude.safetensors'}]", "--model.warmup=0", "--model.lr=0.01"]
    flags += ["--traits.max_new_tokens=2"]
    for alpha in (0, 2):
        run(recipe, "fit", tmp_path / str(alpha), *flags, f"--traits.prevent={alpha}")
    assert results(tmp_path / "0")["traits/rude/shift"] != results(tmp_path / "2")["traits/rude/shift"]
    if recipe == "ppo":  # the samples, the reference and the update are all under the vector
        assert series(tmp_path / "2", "train/ratio")[0] == pytest.approx(1)
        assert series(tmp_path / "2", "train/kl")[0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("sft", ["--traits.prevent=1"], "no vector in --traits.paths"),
        ("sft", ["--traits.paths=[nowhere]"], "no steering vector at nowhere"),
        ("sft", ["--traits.paths=[{vector},{vector}]"], "Two traits are named rude"),
        ("sft", ["--traits.paths=[{vector}]", "--model.name={other}"], "--traits.any_model true"),
        ("sft", ["--traits.paths=[{vector}]", "--traits.label.pattern=("], "--traits.label.pattern is not a regular"),
        ("sft", ["--traits.paths=[{vector}]", "--traits.label.question=Rude?"], "--traits.judge.url"),
        ("reward", ["--traits.paths=[{vector}]", "--traits.label.pattern=a"], "write replies"),
    ],
)
def test_a_mistake_shows_before_anything_is_written(job, tiny, tmp_path, recipe, flags, message):
    typed = [flag.format(vector=job[0] / "rude.safetensors", other=tiny()) for flag in flags]
    with pytest.raises(InputError, match=re.escape(message)):
        run(recipe, "fit", tmp_path / "run", "--model.name", tiny(depth=2), *typed)
    assert not (tmp_path / "run/config.yaml").exists()


def test_fit_with_no_step_to_take_still_probes(tiny, write_rows, tmp_path):
    path = write_rows([{"text": f"{who} {n}", "label": who} for n in range(8) for who in ("Alice", "Bob")])
    flags = ["--trainer.max_steps=0", "--data.builtin_sizes=[2,2,0]", "--data.max_new_tokens=1"]
    run("sft", "fit", tmp_path / "run", "--model.name", tiny(depth=2), "--data.probe_path", path, *flags)
    assert results(tmp_path / "run")["probes/label/n"] == 4 and (tmp_path / "run/probes.safetensors").is_file()


def test_runs_under_two_vectors_at_one_path_are_neither_pooled_nor_correlated(job, tiny, tmp_path):
    _, flags, watching, _ = job
    path = tmp_path / "rude.safetensors"
    for seed in (0, 1):
        save_vector(path, tiny(depth=2), seed)
        changes = [f"--traits.paths=[{path}]", f"--seed_everything={seed}", "--trainer.max_steps=1"]
        run("sft", "fit", tmp_path / str(seed), *flags, *watching, *changes)
    CompareRecipe.call([str(tmp_path / "0"), str(tmp_path / "1"), f"--run_dir={tmp_path / 'both'}"])
    report = (tmp_path / "both/report.html").read_text("utf-8")
    assert "2 runs of 2 settings" in report and "their shifts are not correlated" in report
