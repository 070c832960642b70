import pytest
import torch
import yaml
from datasets import Dataset
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from datamodules import InputError
from datamodules.batching import Packer
from random_models import CHATML
from recipes.runtime.arguments import find_presets
from recipes.sft import SFTRecipe
from tests.runs import assert_same_run, predictions, results, run, series, uneven_files, weights

SMALL = ["--data.builtin_sizes=[8,3,3]", "--data.max_new_tokens=3"]
MARKED = CHATML.replace(
    "{{ m.content }}<|im_end|>\n",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>\n{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>\n{% endif %}",
).replace("}}\n{%", "}}\n{{ '' }}{%")
WORDS = [("Bob needs" + " the" * n, " rope" * (7 - n) + ".") for n in range(7)]
ASKED = [[{"role": "user", "content": ask}, {"role": "assistant", "content": reply.strip()}] for ask, reply in WORDS]
ROWS = {
    "text": [{"text": ask + reply} for ask, reply in WORDS],
    "pairs": [{"prompt": ask, "completion": reply} for ask, reply in WORDS],
    "chat pairs": [{"prompt": turns[:1], "completion": turns[1:]} for turns in ASKED],
    "messages": [{"messages": turns + ASKED[0] * (n % 3)} for n, turns in enumerate(ASKED)],
}


@pytest.fixture(scope="module")
def fitted(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    return run(
        "sft", "fit", folder / "run", *uneven_files(folder), "--model.name", tiny(), "--model.lr=0.02"
    ).folder.path


@pytest.mark.parametrize("form", ROWS)
def test_losses_and_trained_weights_equal_trls(tiny, write_rows, tmp_path, form):
    path, dataset = write_rows(ROWS[form]), Dataset.from_list(ROWS[form])
    flags = ["--model.tuning=full", "--model.optimizer=sgd", "--model.lr=0.2", "--model.warmup=0.4"]
    flags += ["--data.path", path, "--data.val_path", path, "--data.score_trained=true"]
    flags += ["--data.batch_size=7", "--trainer.max_epochs=5"]
    run("sft", "fit", tmp_path / "ours", "--model.name", tiny(), "--trainer.limit_predict_batches=0", *flags)

    tokenizer = AutoTokenizer.from_pretrained(tiny(), chat_template=MARKED)
    settings = {"optim": "sgd", "learning_rate": 0.2, "warmup_steps": 2, "num_train_epochs": 5, "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "per_device_train_batch_size": 7, "save_strategy": "no"}
    config = SFTConfig(tmp_path / "trl", assistant_only_loss=form == "messages", report_to="none", **settings)
    model = AutoModelForCausalLM.from_pretrained(tiny())
    peer = SFTTrainer(model, config, train_dataset=dataset, eval_dataset=dataset, processing_class=tokenizer)
    peer.train()

    losses = [entry["loss"] for entry in peer.state.log_history if "loss" in entry]
    assert list(series(tmp_path / "ours").values()) == pytest.approx(losses, abs=1e-4)
    assert results(tmp_path / "ours")["val/loss_start"] == pytest.approx(losses[0], abs=1e-4)
    assert results(tmp_path / "ours")["val/loss"] == pytest.approx(peer.evaluate()["eval_loss"], abs=1e-4)
    assert losses[-1] < losses[0] - 0.5
    torch.testing.assert_close(weights(tmp_path / "ours"), model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_every_architecture_exports_what_it_trained(any_model, tmp_path, tuning):
    flags = [*SMALL, "--model.name", any_model, f"--model.tuning={tuning}", "--model.lr=0.01"]
    backbone = run("sft", "fit", tmp_path, *flags, "--model.gradient_checkpointing=true").model.backbone.eval()
    assert results(tmp_path)["val/loss"] < results(tmp_path)["val/loss_start"]
    SFTRecipe.main(["export", f"--run_dir={tmp_path}", "--merge=true"])
    rows, [slots] = Packer("flat").pack([range(10, 30)])
    for folder in ("export", "export-1"):
        logits = AutoModelForCausalLM.from_pretrained(tmp_path / folder)(rows.input_ids).logits[0]
        torch.testing.assert_close(logits, backbone.logits(rows, torch.tensor(slots)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_merged_qlora_model_scores_as_the_quantised_one_did(tiny, tmp_path, architecture):
    pytest.importorskip("bitsandbytes")
    run(
        "sft",
        "fit",
        tmp_path / "run",
        *SMALL,
        "--preset=qlora_8b",
        "--model.name",
        tiny(architecture),
        "--model.lr=0.01",
    )
    SFTRecipe.main(["export", f"--run_dir={tmp_path / 'run'}", "--merge=true", f"--output={tmp_path / 'merged'}"])
    for name, model in {"a": "merged", "b": "run/export"}.items():
        run("sft", "test", tmp_path / name, SMALL[0], "--model.name", tmp_path / model)
        assert results(tmp_path / name)["test/loss"] == pytest.approx(results(tmp_path / "run")["test/loss"], abs=2e-3)
    assert set(find_presets("sft")) == {"qlora_8b"}  # or another preset lacks a test


def test_the_saved_configuration_is_resolved_and_repeats_the_run(fitted, tmp_path):
    assert yaml.safe_load((fitted / "config.yaml").read_text())["model"]["tuning"] == "lora"
    run("sft", "fit", tmp_path, "--config", fitted / "config.yaml")
    assert_same_run(tmp_path, fitted, tolerance=0)


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("--trainer.max_epochs=3 --trainer.check_val_every_n_epoch=2", 6),
        ("--trainer.max_steps=5 --trainer.val_check_interval=3", 5),
        ("--trainer.max_steps=1 --checkpoint.export=best", 1),
        ("--trainer.max_time=00:00:00:00", 1),
    ],
)
def test_a_run_ends_on_a_whole_step_that_is_saved_and_validated(tiny, tmp_path, monkeypatch, flags, steps):
    monkeypatch.setattr("lightning.pytorch.callbacks.Timer.on_fit_start", lambda *_: None)  # time is up in mid-window
    shares = ["--data.batch_size=2", "--trainer.accumulate_grad_batches=2"]
    run("sft", "fit", tmp_path, *SMALL, "--model.name", tiny(), *shares, *flags.split())
    assert torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["global_step"] == steps
    run("sft", "validate", tmp_path, "--ckpt_path=last")
    assert results(tmp_path)["val/loss"] == results(tmp_path / "validate-1")["val/loss"]


def test_a_flag_that_lightning_refuses_late_spoils_no_folder(tiny, tmp_path):
    for flags in ([*SMALL, "--model.name", tiny()], ["--ckpt_path=last", "--trainer.max_epochs=2"]):
        before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
        with pytest.raises(InputError, match="val_check_interval"):
            run("sft", "fit", tmp_path, *flags, "--trainer.val_check_interval=100")
        assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before
        run("sft", "fit", tmp_path, *flags)


def test_bf16_true_keeps_positions_and_trained_weights_exact(tiny, tmp_path):
    model = run("sft", "fit", tmp_path, *SMALL, "--model.name", tiny(), "--trainer.precision=bf16-true").model
    exact = [*model.buffers(), *(weight for weight in model.parameters() if weight.requires_grad)]
    assert {each.dtype for each in exact} == {torch.float32}
    assert model.backbone.model.get_input_embeddings().weight.dtype == torch.bfloat16


def test_a_checkpoint_does_not_resume_with_other_data(fitted, tmp_path):
    with pytest.raises(InputError, match="The data has changed"):
        run("sft", "fit", tmp_path, f"--ckpt_path={fitted / 'checkpoints/last.ckpt'}", "--data.source=builtin")


def test_predict_writes_what_transformers_writes(fitted, tmp_path):
    prompts = ["Bob needs <b>rope</b>", "salt"]
    flags = ["--model.name", fitted / "export", "--data.max_new_tokens=6", "--system=Hi", "--prompt", *prompts]
    run("sft", "predict", tmp_path, *flags)
    model = AutoPeftModelForCausalLM.from_pretrained(fitted / "export")
    tokenizer = AutoTokenizer.from_pretrained(fitted / "export")
    for prompt, record in zip(prompts, predictions(tmp_path), strict=True):
        messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=6, eos_token_id=[1, 3])[0, inputs["input_ids"].shape[1] :]
        assert record["prediction"] == tokenizer.decode(new, skip_special_tokens=True).strip()
    assert "&lt;b&gt;rope" in (tmp_path / "report.html").read_text("utf-8")


def test_fit_shows_the_trained_tokens_and_counts_long_rows(tiny, write_rows, tmp_path, capsys):
    path = write_rows([{"prompt": "Bob needs", "completion": " rope" * n} for n in (1, 50)])
    flags = ["--data.path", path, "--data.val_fraction=0", "--data.max_length=20", "--model.name", tiny()]
    run("sft", "fit", tmp_path / "run", *flags)
    said = capsys.readouterr().err
    assert "<s>Bob needs⟦ rope</s>⟧" in said
    assert "Over 20 tokens: 1 truncated, 0 dropped." in said
    assert results(tmp_path / "run")["data/train/truncated"] == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit --trainer.strategy fsdp", "deepspeed_stage_3"),
        ("fit --trainer.num_nodes 2", "need a launcher"),
        ("fit --trainer.devices -1", "--trainer: "),
        ("fit --trainer.devices 2 --trainer.val_check_interval 00:00:00:01", "in batches"),
        ("fit --checkpoint.patience 0", "--checkpoint.patience must be at least 1"),
        ("fit --checkpoint.export best --data.builtin_sizes [2,0,0]", "need validation data"),
        ("fit --model.tuning full --model.optimizer muon", "Muon takes only"),
        ("fit --model.tuning full --model.name RUN/export", "by a recipe's `export` with --merge true"),
        ("fit --trainer.strategy deepspeed_stage_2 --trainer.precision 16-mixed", "bf16 or float32"),
        ('fit {"zero_optimization":{"stage":2},"gradient_accumulation_steps":4}', "accumulate_grad_batches gives 1"),
        ('fit {"zero_optimization":{"stage":2,"ofload":1}}', "zero_optimization.ofload"),
        ('fit {"zero_optimization":{"stage":2},"optimizer":{"params":{"lr":1}}}', "use the --model flags"),
        ('fit {"zero_optimization":', "is not JSON"),
        ("predict --system Hi", "--prompt"),
        ("test --run_dir RUN --ckpt_path best", "--checkpoint.export best"),
        ("export", "needs the --run_dir"),
        ("export --run_dir RUN --output RUN/export", "Choose another --output"),
    ],
)
def test_a_mistake_ends_in_one_line_and_leaves_no_folder(fitted, tiny, tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    subcommand, *flags = command.replace("RUN", str(fitted)).split()
    if "{" in command:
        (tmp_path / "own.json").write_text(flags[0])
        flags = ["--trainer.strategy=own.json"]
    with pytest.raises(SystemExit, match="2"):
        SFTRecipe.main([subcommand, *([] if subcommand == "export" else ["--model.name", tiny()]), *flags])
    [line] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert message in line
    assert not (tmp_path / "runs").exists()


def test_weights_can_be_read_by_whoever_can_read_the_other_files(tiny, tmp_path):
    run(
        "sft", "fit", tmp_path, "--model.name", tiny(depth=2), *uneven_files(tmp_path.parent), "--data.max_new_tokens=1"
    )
    assert len({path.stat().st_mode for path in (tmp_path / "export").iterdir()}) == 1


def test_a_run_without_checkpoints_validates_the_weights_that_it_ends_with(tiny, tmp_path):
    flags = ["--model.name", tiny(), "--data.builtin_sizes=[8,3,0]", "--data.batch_size=4", "--data.max_new_tokens=1"]
    flags += ["--trainer.max_epochs=2", "--trainer.max_steps=3", "--model.lr=0.1"]
    run("sft", "fit", tmp_path / "saved", *flags)
    run("sft", "fit", tmp_path / "unsaved", *flags, "--trainer.enable_checkpointing=false")
    assert results(tmp_path / "unsaved")["val/loss"] == results(tmp_path / "saved")["val/loss"]
