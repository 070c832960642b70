import json

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from torch.nn.functional import softplus
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from datamodules import InputError
from datamodules.reward import PreferenceDataModule
from datamodules.sft import SFTDataModule
from datamodules.text.pairs import read_preference
from recipes.reward import RewardRecipe
from tests.processes import run_on_two_ranks
from tests.runs import assert_same_run, command, predictions, results, run, series, zero_config

USER, GOOD, BAD = ({"role": r, "content": c} for r, c in (("user", "Hi"), ("assistant", "a"), ("assistant", "b")))
FORMS = [
    {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
    {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
    {"prompt": "Hi", "chosen": [USER, GOOD], "rejected": [USER, BAD]},
    {"Prompt": json.dumps([USER]), "Chosen": json.dumps([GOOD]), "Rejected": json.dumps([BAD])},
    {"instruction": "Hi", "input": "", "output": "c", "chosen": "a", "rejected": "b"},
]


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    """Rope is preferred to salt. In a third of the pairs it is the longer reply."""
    rows = [
        {
            "instruction": f"Bob {n}",
            "chosen": "the " * (n % 3) + "rope",
            "rejected": "the " + "salt" + "." * (n % 3 == 1),
        }
        for n in range(33)
    ]
    (path := tmp_path_factory.mktemp("pairs") / "pairs.json").write_text(
        json.dumps([*rows, rows[0] | {"rejected": "rope"}])
    )
    return ["--model.name", tiny(depth=2), "--data.path", path, "--data.val_fraction=0.3", "--trainer.max_epochs=3"]


@pytest.mark.parametrize("row", FORMS)
def test_each_conversational_form_gives_the_same_pair(row):
    pair = read_preference("row 1", row)
    assert (pair.chosen.messages, pair.rejected.messages) == ([USER, GOOD], [USER, BAD])


@pytest.mark.parametrize(
    "row",
    [{"prompt": "It is ", "chosen": "blue", "rejected": "black"}, {"chosen": "It is blue", "rejected": "It is black"}],
)
def test_plain_text_has_its_prompt_given_or_implied(row):
    pair = read_preference("row 1", row)
    assert (pair.chosen.prompt, *pair.replies) == ("It is ", "blue", "black")


def test_a_missing_side_is_named():
    with pytest.raises(InputError, match=r"row 1: rejected: missing\. The row has prompt, chosen"):
        read_preference("row 1", {"prompt": "a", "chosen": "b"})


def test_the_public_pairs_are_all_accounted_for(chat, public_data):
    data = PreferenceDataModule(chat, path=str(public_data / "preferences/instruction-data-with-preference.json"))
    data.setup("fit")
    assert (sum(data.equal_sides.values()), sum(map(len, data.pairs.values()))) == (6, 1094)


@pytest.mark.parametrize("tuning", ["lora", "full"])
@torch.no_grad()
def test_it_learns_and_plain_libraries_give_its_rewards_and_loss(job, tmp_path, tuning):
    with torch.enable_grad():
        run("reward", "fit", tmp_path, *job, f"--model.tuning={tuning}", "--model.lr=0.01")
    found, records = results(tmp_path), predictions(tmp_path)
    assert series(tmp_path)[0] == pytest.approx(0.693147)
    longer = [len(each["chosen"]) > len(each["rejected"]) for each in records]
    assert found["val/accuracy"] == 1 > found["val/control/longer"] == pytest.approx(sum(longer) / len(longer))
    assert found["data/train/equal_sides"] + found["data/val/equal_sides"] == 1

    RewardRecipe.main(["export", f"--run_dir={tmp_path}", "--merge=true"])
    kind = AutoModelForSequenceClassification if tuning == "full" else AutoPeftModelForSequenceClassification
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")

    def score(model, record, side):
        turns = [USER | {"content": record["prompt"].removeprefix("user: ")}, GOOD | {"content": record[side]}]
        return model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()

    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "export-1")
    for model in (kind.from_pretrained(tmp_path / "export", num_labels=1), merged):
        plain = torch.tensor([[score(model, each, side) for side in ("chosen", "rejected")] for each in records])
        own = torch.tensor([[each["reward_chosen"], each["reward_rejected"]] for each in records])
        torch.testing.assert_close(own, plain, rtol=0, atol=1e-3)
    assert found["val/loss"] == pytest.approx(softplus(plain[:, 1] - plain[:, 0]).mean().item(), abs=1e-3)


def test_zero_3_agrees_with_one_process(job, tmp_path):
    pytest.importorskip("deepspeed")
    flags = [*job, "--model.optimizer=sgd", "--model.lr=0.02", "--trainer.max_epochs=1"]
    run("reward", "fit", tmp_path / "alone", *flags, "--data.batch_size=6", "--data.layout=flat")
    run_on_two_ranks(
        [command("reward", "fit", tmp_path / "zero", *flags, "--data.batch_size=3", zero_config(tmp_path, 3))]
    )
    assert_same_run(tmp_path / "zero", tmp_path / "alone")


@pytest.mark.parametrize("row", FORMS[:4])
def test_sft_takes_a_pairs_chosen_side(chat, write_rows, row):
    [example] = SFTDataModule(chat, path=str(write_rows([row])), val_fraction=0).examples["train"]
    assert (example.messages, example.replies) == ([USER, GOOD], (1,))


def test_in_bf16_the_head_trains_and_scores_in_single_precision(job, tmp_path):
    model = run("reward", "fit", tmp_path, *job, "--trainer.precision=bf16-mixed").model
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    assert (model.scored["val"] != model.scored["val"].bfloat16().float()).all()
