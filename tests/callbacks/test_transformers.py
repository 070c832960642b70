"""The instruments in transformers' trainer and in TRL's."""

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from callbacks import HessianMonitor, LayerProbes, TransformersCallback
from datamodules import InputError
from datamodules.probing import ProbeSet
from recipes.runtime import write_report
from recipes.sft import SFTRecipe
from tests.dense import assert_extremes, dense_eigenvalues

PROMPTS = [f"{who} wants{' rope' * count}" for who in ("Ana", "Bo") for count in range(3)]
ROWS = {
    "SFT": [{"text": f"{prompt} salt."} for prompt in PROMPTS],
    "DPO": [{"prompt": prompt, "chosen": " salt.", "rejected": " the water."} for prompt in PROMPTS],
    "GRPO": [{"prompt": prompt} for prompt in PROMPTS],
}
MEASURED = "layers.1.self_attn.v_proj.lora"


class Logger(TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append((state.global_step, logs))


def train(kind, name, folder, *callbacks):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    adapter = LoraConfig(
        r=1, target_modules=["v_proj"], lora_dropout=0.2, init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), adapter)
    settings = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 2}
    settings |= {"learning_rate": 0.01, "use_cpu": True, "bf16": True, "report_to": [], "save_steps": 3}
    parts = {"model": model, "processing_class": tokenizer, "callbacks": list(callbacks)}
    if kind == "plain":
        rows = [{"input_ids": (ids := tokenizer.encode(text)), "labels": ids, "note": text} for text in PROMPTS]
        parts |= {"train_dataset": rows, "data_collator": DataCollatorForSeq2Seq(tokenizer)}
        trainer = Trainer(args=TrainingArguments(folder, **settings), **parts)
    else:
        if kind == "GRPO":
            settings |= {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}
            parts["reward_funcs"] = lambda completions, **_: [float(sum(map(ord, text)) % 7) for text in completions]
        arguments = getattr(trl, f"{kind}Config")(folder, **settings)
        trainer = getattr(trl, f"{kind}Trainer")(args=arguments, train_dataset=Dataset.from_list(ROWS[kind]), **parts)
    trainer.train()
    return trainer


def own_logs(trainer):
    entries = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [{key: value for key, value in entry.items() if "time" not in key} for entry in entries]


def reply_log_probs(model, ids, start):
    return -cross_entropy(model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="none")


def independent_loss(kind, trainer, name):
    """Return a plain copy of the trained model, and the loss on all rows as a function of such a model."""
    trainer.save_model(folder := f"{trainer.args.output_dir}/saved")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name), folder).eval()
    rows = trainer.train_dataset
    if kind != "DPO":
        return (
            model,
            lambda own: -torch.cat([reply_log_probs(own, torch.tensor(row["input_ids"]), 1) for row in rows]).mean(),
        )

    def margins(own):
        def score(row, side):
            return reply_log_probs(
                own, torch.tensor(row["prompt_ids"] + row[f"{side}_ids"]), len(row["prompt_ids"])
            ).sum()

        return torch.stack([score(row, "chosen") - score(row, "rejected") for row in rows])

    set_seed(0)
    start = LoraConfig(r=1, target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    reference = get_peft_model(AutoModelForCausalLM.from_pretrained(name), start).eval()
    with torch.no_grad():
        offsets = margins(reference)
    return model, lambda own: -logsigmoid(trainer.args.beta * (margins(own) - offsets)).mean()


@pytest.mark.parametrize("kind", ["plain", "SFT", "DPO", "GRPO"])
def test_a_trainer_is_measured_on_its_own_loss_and_ends_as_it_would_have(kind, tiny, tmp_path):
    name = tiny(depth=2)
    monitor = HessianMonitor(2, batches=2, batch_size=3, parameters=f"{MEASURED}_..default")
    labelled = ProbeSet(
        [f"{prompt}{'!' * count}" for prompt in PROMPTS for count in range(4)], {"who": [0] * 12 + [1] * 12}
    )
    probes, logger = LayerProbes(2, labelled), Logger()
    watched = train(kind, name, tmp_path / "on", TransformersCallback(monitor, probes), logger)
    unwatched = train(kind, name, tmp_path / "off")

    torch.testing.assert_close(watched.model.state_dict(), unwatched.model.state_dict(), rtol=0, atol=0)
    assert own_logs(watched) == own_logs(unwatched)
    assert not monitor.failures | probes.failures
    assert [step for step, logs in logger.logs if "curvature/lambda_max" in logs] == [0, 2, 3]
    assert monitor.history[2]["curvature/edge"] > 0
    assert all(metrics["curvature/converged"] for metrics in monitor.history.values())
    assert "probes/who/control/words" in probes.history[3]
    if kind != "GRPO":
        model, loss = independent_loss(kind, watched, name)
        spectrum = dense_eigenvalues(model, loss, lambda weight_name, _: MEASURED in weight_name)
        assert_extremes(monitor.history[3], spectrum)


def test_the_report_is_drawn_from_the_trainer_s_logs_and_again_from_its_checkpoint(tiny, tmp_path, write_rows, capsys):
    rows = [{"text": prompt + "!" * count, "label": "Ana" in prompt} for prompt in PROMPTS for count in range(4)]
    monitors = HessianMonitor(2, top=0), LayerProbes(2, str(write_rows(rows)))
    train("plain", tiny(depth=2), tmp_path / "run", TransformersCallback(*monitors, report=write_report))
    assert "Step 2: critical_lr" in capsys.readouterr().err
    report = tmp_path / "run/report.html"
    titles = ("Loss", "Steps", "Critical learning rate", "before and after")
    assert all(title in report.read_text("utf-8") for title in titles)
    report.unlink()
    SFTRecipe.main(["report", f"--run_dir={tmp_path / 'run'}"])
    assert all(title in report.read_text("utf-8") for title in titles)


def test_a_collator_with_a_generator_a_loss_function_and_a_resume_leave_no_trace(tiny, tmp_path):
    def summed(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].flatten(0, 1)
        return cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch

    def fit(folder, *callbacks, checkpoint=None):
        set_seed(0)
        tokenizer = AutoTokenizer.from_pretrained(tiny(depth=2), mask_token="<s>")
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(tiny(depth=2)),
            TrainingArguments(tmp_path / folder, max_steps=4, save_steps=2, use_cpu=True, report_to=[]),
            DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.7, seed=3),
            [{"input_ids": tokenizer.encode(text)} for text in PROMPTS],
            compute_loss_func=summed,
            callbacks=list(callbacks),
        )
        trainer.train(checkpoint)
        return trainer

    def monitors():
        labelled = ProbeSet(
            [f"{prompt}{'!' * count}" for prompt in PROMPTS for count in range(4)], {"odd": [0, 1] * 12}
        )
        return TransformersCallback(HessianMonitor(2, top=0), LayerProbes(2, labelled))

    watched = fit("on", monitors())
    torch.testing.assert_close(watched.model.state_dict(), fit("off").model.state_dict(), rtol=0, atol=0)
    logs = fit("again", monitors(), checkpoint=str(tmp_path / "on/checkpoint-2")).state.log_history
    assert [entry["step"] for entry in logs if "curvature/loss" in entry] == [0, 2, 4]
    assert "probes/odd/layer_0/control/untrained" in [entry for entry in logs if "probes/odd/n" in entry][-1]


def test_a_batch_whose_labels_are_all_masked_weighs_nothing(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    collate = DataCollatorForSeq2Seq(tokenizer)
    ids = tokenizer.encode("Ana wants rope")
    row, masked = ({"input_ids": ids, "labels": labels} for labels in (ids, [-100] * len(ids)))
    alone = HessianMonitor(top=0, batches=[collate([row])])
    beside = HessianMonitor(top=0, batches=[collate([masked]), collate([row])], prefix="beside")
    arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[], save_strategy="no")
    model = AutoModelForCausalLM.from_pretrained(tiny())
    Trainer(model, arguments, collate, [row], callbacks=[TransformersCallback(alone, beside)]).train()
    for key in ("loss", "critical_lr"):
        assert beside.history[0][f"beside/{key}"] == alone.history[0][f"curvature/{key}"]


def test_a_bare_monitor_and_two_with_one_prefix_are_refused(tiny, tmp_path):
    with pytest.raises(InputError, match=r"TransformersCallback\(HessianMonitor"):
        train("plain", tiny(), tmp_path, HessianMonitor())
    with pytest.raises(InputError, match="prefix"):
        TransformersCallback(HessianMonitor(), HessianMonitor(top=0))
