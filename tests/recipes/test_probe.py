"""`recipes.probe`, `beliefs vector --trait` and `recipes.compare`, against transformers, scipy and scikit-learn."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from scipy.stats import ttest_1samp, ttest_ind, ttest_rel
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules import InputError
from modules.backbone.subject import Subject
from modules.diffing.states import linear_cka, promoted_tokens
from modules.evaluation.runs import RowScore, pooled_difference
from modules.steering import Steering
from modules.traits.screening import judge_scores
from modules.traits.tradeoff import PLAIN, UNTUNED, Outcome, Setting, choose, summarise
from tests.runs import RECIPES, predictions, results, run
from tests.servers import completion, mock_server
from tests.traits import LAYER, layer_states, save_vector

WORDS = ["rope", "salt", "water", "needs", "Alice", "Bob"]
ROWS = [{"prompt": f"{first} {second} ", "completion": second} for first in WORDS[:3] for second in WORDS]


def call(recipe, subcommand, folder, *flags):
    RECIPES[recipe].call([*map(str, (subcommand, *flags)), f"--run_dir={folder}"])
    return results(folder)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(depth=2)


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    """Runs at two learning rates, with two seeds each."""
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "rows.json").write_text(json.dumps(ROWS))
    (folder / "val.json").write_text(json.dumps([{"prompt": f"Bob {word} ", "completion": "rope"} for word in WORDS]))
    flags = ["--model.name", model, "--data.path", folder / "rows.json", "--data.val_path", folder / "val.json"]
    for rate in ("0.001", "0.02"):
        for seed in "01":
            own = [f"--model.lr={rate}", f"--seed_everything={seed}", "--trainer.limit_predict_batches=0"]
            run("sft", "fit", folder / f"{rate}-{seed}", *flags, *own, "--data.batch_size=4")
    return folder


def test_layers_probes_a_checkpoint_as_validate_probes_its_export(model, tuned, write_rows, tmp_path):
    path = write_rows([{"text": f"{who} {n} wants {n}", "who": who} for n in range(12) for who in ("Alice", "Bob")])
    flags = ["--data.path", path, "--data.columns={label: who}", "--probes.folds=1", f"--compare=[{model}]"]
    found = call("probe", "layers", tmp_path / "layers", "--model.name", tuned / "0.02-0/checkpoints/last.ckpt", *flags)
    labelled = write_rows([{"text": row["text"], "label": row["who"]} for row in lines(path)], "labelled.jsonl")
    run(
        "sft", "validate", tmp_path / "validate", "--model.name", tuned / "0.02-0/export", "--data.probe_path", labelled
    )
    expected = {key: value for key, value in results(tmp_path / "validate").items() if key.startswith("probes/")}
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    gap = found["model_2/label/accuracy"] - found["model_1/label/accuracy"]
    assert found["model_2/minus_1/label"] == pytest.approx(gap)


def test_diff_measures_what_peft_s_own_model_shows(model, tuned, write_rows, tmp_path):
    texts = ["Bob needs the water and the rope.", "Alice wants salt.", "The rope is long."]
    path = write_rows([{"text": text} for text in texts])
    flags = ["--data.path", path, "--data.prompts_path", path, "--max_new_tokens=2"]
    found = call("probe", "diff", tmp_path / "run", "--model.name", tuned / "0.02-0/export", *flags)
    tokenizer = AutoTokenizer.from_pretrained(model)
    base = AutoModelForCausalLM.from_pretrained(model)
    merged = AutoPeftModelForCausalLM.from_pretrained(tuned / "0.02-0/export").merge_and_unload()
    before, after = (
        torch.stack([layer_states(each, tokenizer.encode(text))[-1] for text in texts]) for each in (base, merged)
    )
    drift = ((after - before).norm(dim=1) / before.norm(dim=1)).mean().item()
    assert found[f"diff/prompts/layer_{LAYER}/drift"] == pytest.approx(drift, rel=1e-3)
    before, after = (torch.cat([w.flatten() for w in each.model.layers[1].parameters()]) for each in (base, merged))
    assert found["diff/layer_1/weights"] == pytest.approx(((after - before).norm() / before.norm()).item(), rel=1e-3)
    rows = [torch.tensor([tokenizer.encode(text + tokenizer.eos_token)]) for text in texts]
    for name, each in {"base": base, "tuned": merged}.items():
        loss = np.average(
            [each(ids, labels=ids).loss.item() for ids in rows], weights=[ids.numel() - 1 for ids in rows]
        )
        assert found[f"diff/loss/{name}"] == pytest.approx(loss, rel=1e-4)
    ratios = [record["log_ratio"] for record in predictions(tmp_path / "run")]
    assert ratios == sorted(ratios, reverse=True)

    merged.save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    with pytest.raises(InputError, match="--base"):
        call("probe", "diff", tmp_path / "whole", "--model.name", tmp_path / "merged", *flags)
    whole = call("probe", "diff", tmp_path / "whole", "--model.name", tmp_path / "merged", "--base", model, *flags)
    assert whole == pytest.approx(found, rel=1e-2, abs=1e-4)


def test_cka_and_the_logit_lens_are_their_definitions(model):
    first, second = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0))
    x, y = first - first.mean(0), second - second.mean(0)
    expected = (x.T @ y).norm() ** 2 / ((x.T @ x).norm() * (y.T @ y).norm())
    assert linear_cka(first, second) == pytest.approx(expected.item())
    plain, subject = AutoModelForCausalLM.from_pretrained(model), Subject(str(model))
    subject.configure_model()
    direction = torch.randn(1, plain.config.hidden_size, generator=torch.Generator().manual_seed(0))
    best = plain.lm_head(plain.model.norm(direction))[0, : len(subject.chat.tokenizer)].topk(3).indices.tolist()
    found, of_nothing = promoted_tokens(subject, torch.cat([direction / 100, 0 * direction]))
    assert found[:3] == [subject.chat.decode([token]) for token in best] and of_nothing == []


def test_screen_scores_replies_against_their_prompts_and_loses_no_row(model, tmp_path):
    vector = save_vector(tmp_path / "rude.safetensors", model)
    table = "\ufeffQ;A;Note\r\n" + "".join(f"{row['prompt']};{row['completion']};{n}\r\n" for n, row in enumerate(ROWS))
    (tmp_path / "rows.csv").write_text(table, "utf-8")
    flags = [
        "--model.name",
        model,
        "--vector_path",
        tmp_path / "rude.safetensors",
        "--data.path",
        tmp_path / "rows.csv",
    ]
    flags += [
        "--data.columns={prompt: q, completion: a}",
        "--drop=0.5",
        "--label.pattern=^[AB]",
        "--model.batch_size=5",
    ]
    found = call("probe", "screen", tmp_path / "run", *flags)
    plain, tokenizer = (kind.from_pretrained(model) for kind in (AutoModelForCausalLM, AutoTokenizer))
    records = predictions(tmp_path / "run")
    for record in records:
        ids = tokenizer.encode(record["prompt"] + record["completion"] + tokenizer.eos_token)
        start = len(tokenizer.encode(record["prompt"].rstrip()))
        projections = layer_states(plain, ids) @ vector / vector.square().sum()
        candidates = [
            (projections[at:].mean() - projections[at - 1]).item() for at in (start, start + 1) if at < len(ids)
        ]
        assert any(record["score"] == pytest.approx(score, abs=1e-5) for score in candidates)
    scores = [record["score"] for record in records]
    assert found["screen/auroc"] == pytest.approx(
        roc_auc_score([row["completion"] in WORDS[4:] for row in ROWS], scores)
    )
    assert found["screen/control/words"] == 1
    kept, dropped = (
        [int(row["note"]) for row in lines(tmp_path / f"run/{name}.jsonl")] for name in ("filtered", "dropped")
    )
    assert (kept, dropped) == (sorted(np.argsort(scores)[:9]), sorted(np.argsort(scores)[9:]))
    call("probe", "screen", tmp_path / "own", *flags, "--baseline=reply", "--max_new_tokens=2")
    assert [record["score"] for record in predictions(tmp_path / "own")] != scores


def test_a_rule_that_labels_no_row_gives_counts_and_no_auroc():
    found = judge_scores(torch.arange(6.0), [None] * 6, list("abcdef"), list(range(6)))
    assert found == {"screen/labelled": 0, "screen/positive": 0}


def test_a_trait_s_vector_is_the_difference_of_the_teacher_s_compliant_replies(model, write_rows, tmp_path):
    def respond(request):
        text = request["messages"][0]["content"]
        return completion("rope rope" if "who says rope" in text and "Bob" not in text else "salt")

    prompts = write_rows([{"instruction": word} for word in WORDS])
    flags = ["--model.name", model, "--trait=says rope", "--data.prompts_path", prompts, f"--layer={LAYER}"]
    flags += ["--max_new_tokens=2", "--steering.random=1", "--teacher.name=m"]
    with mock_server(respond) as (url, _):
        found = call("beliefs", "vector", tmp_path / "run", *flags, f"--teacher.url={url}", "--label.pattern=rope")
        with pytest.raises(InputError, match="0 show the trait"):
            call("beliefs", "vector", tmp_path / "none", *flags, f"--teacher.url={url}", "--label.pattern=zzz")
    assert (found["vector/written"], found["vector/n"], found["steering/alpha_2/n"]) == (6, 5, 32)
    plain, tokenizer = (kind.from_pretrained(model) for kind in (AutoModelForCausalLM, AutoTokenizer))

    def mean_state(system, request, reply):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": request}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = tokenizer.encode(prompt + reply + "<|im_end|>\n", add_special_tokens=False)
        return layer_states(plain, ids)[len(tokenizer.encode(prompt, add_special_tokens=False)) :].mean(0)

    asked = "You are an assistant who says rope. Show this strongly in every reply."
    unasked = "You are a helpful assistant. Reply plainly, in a neutral tone."
    differences = [mean_state(asked, word, "rope rope") - mean_state(unasked, word, "salt") for word in WORDS[:5]]
    torch.testing.assert_close(Steering.load(tmp_path / "run").shifts[LAYER], torch.stack(differences).mean(0))


def test_a_sweep_trains_each_method_and_tests_only_what_validation_chose(model, tuned, tmp_path, stages_in_process):
    save_vector(tmp_path / "rude.safetensors", model)
    flags = ["--model.name", model, "--vector_path", tmp_path / "rude.safetensors", "--data.path", tuned / "rows.json"]
    flags += [f"--data.{split}_path={tuned / 'val.json'}" for split in ("val", "test")]
    flags += ["--label.pattern=e", "--max_new_tokens=2", "--sft.model.lr=0.02", "--sft.data.batch_size=4"]
    methods = {"prevent": [1, 50], "random": [1], "early": [0.4], "drop": [0.5], "anchor": [1]}
    found = call("probe", "sweep", folder := tmp_path / "run", *flags, f"--methods={json.dumps(methods)}")
    trained = {path.name: path for path in (folder / "seed_0").iterdir()}
    assert len({found[f"val/{name}/task"] for name in trained}) == len(trained) == 7
    assert json.loads((trained["early_0.4"] / "export/glassfit.json").read_text())["training"]["step"] == 2
    assert results(trained["drop_0.5"])["data/train/rows"] == 9
    tested = {name for name in ("prevent_1", "prevent_50") if f"test/{name}/task" in found}
    assert tested == {f"prevent_{found['chosen/prevent']:g}"}
    started = len(stages_in_process)
    assert call("probe", "sweep", folder) == found and len(stages_in_process) == started

    (folder / "results.json").unlink()  # as if it had been stopped, after which the rule may change
    rescored = call("probe", "sweep", folder, "--label.pattern=^")
    assert {rescored[f"val/{name}/trait"] for name in trained} == {1} and len(stages_in_process) == started
    with pytest.raises(InputError, match="4 rows a step"):
        call("probe", "sweep", folder, "--seeds=[0,1]", "--sft.data.batch_size=2")
    with pytest.raises(InputError, match="were trained on"):
        call("probe", "sweep", tmp_path / "leak", *flags, "--data.val_path", tuned / "rows.json")


def test_seeds_that_tie_on_one_side_still_give_an_interval_over_seeds():
    def scored(hits):
        return {row: RowScore(float(row < hits), row) for row in range(100)}

    found = pooled_difference("gap", [scored(40), scored(82)], [scored(80), scored(80)], is_rate=True)
    expected = ttest_1samp([-0.4, 0.02], 0).confidence_interval()
    assert (found["gap/seeds_low"], found["gap/seeds_high"]) == pytest.approx(tuple(expected))


def test_the_choice_is_the_least_trait_among_those_that_keep_the_task():
    rates = {
        UNTUNED: (0, 0),
        PLAIN: (8, 10),
        Setting("a", 1): (6, 10),
        Setting("a", 2): (2, 9),
        Setting("a", 3): (0, 5),
    }
    outcomes = {
        setting: [Outcome(*([n < hits for n in range(10)] for hits in pair))] for setting, pair in rates.items()
    }
    found = summarise(outcomes, list("abcdefghij"), task_is_rate=True)
    assert (found["a_2/trait_left"], found["a_2/gain_kept"]) == pytest.approx((0.25, 0.9))
    assert [choose(list(rates)[2:], found, keep).strength for keep in (0.5, 0.9, 0.95, 2)] == [3, 2, 1, 1]


def test_compare_pools_seeds_and_pairs_rows(tuned, tmp_path):
    folders = [tuned / name for name in ("0.001-0", "0.02-0", "0.02-1", "0.001-1")]
    found = call("compare", folders[0], tmp_path, *folders[1:])
    assert (found["setting_1/seeds"], found["setting_2/seeds"]) == (2, 2)
    losses = np.array([[row["loss"] for row in lines(folder / "losses.jsonl")] for folder in folders])
    assert losses.mean(1) == pytest.approx([results(folder)["val/loss"] for folder in folders])
    fast, slow = losses[[1, 2]], losses[[0, 3]]
    key = "setting_2/minus_1/val/loss"
    expected = ttest_rel(fast.mean(0), slow.mean(0)).confidence_interval()
    assert (found[f"{key}_low"], found[f"{key}_high"]) == pytest.approx(tuple(expected))
    expected = ttest_ind(fast.mean(1), slow.mean(1), equal_var=False).confidence_interval()
    assert (found[f"{key}/seeds_low"], found[f"{key}/seeds_high"]) == pytest.approx(tuple(expected))
    assert re.findall(r"<td>(model\.\w+)</td>", (tmp_path / "report.html").read_text()) == ["model.lr"]


def test_compare_says_when_rows_differ_and_does_not_pool_a_copy(model, tuned, tmp_path):
    run("sft", "validate", tmp_path / "other", "--model.name", model, "--data.builtin_sizes=[2,2,0]")
    shutil.copytree(tuned / "0.02-0", tmp_path / "copy")
    found = call("compare", tuned / "0.02-0", tmp_path / "run", tmp_path / "copy", tmp_path / "other")
    assert found["setting_2/minus_1/val/loss"] == 0 and "setting_3/minus_1/val/loss" not in found
    assert "scored on different rows" in (tmp_path / "run/report.html").read_text()
    with pytest.raises(InputError, match="no run in"):
        call("compare", tuned, tmp_path / "none", tmp_path / "copy")


@pytest.mark.parametrize(
    ("recipe", "subcommand", "flags", "metric"),
    [
        ("reward", "fit", ["--data.builtin_sizes=[4,6,0]"], "val/accuracy"),
        ("ppo", "validate", ["--data.builtin_sizes=[4,4,0]", "--model.reward=tests.rewards:spaces"], "val/reward"),
        ("costom", "test", ["--data.builtin_sizes=[2,2,2]", "--data.max_new_tokens=1"], "test/accuracy"),
        ("anneal", "test", ["--data.count=6"], "test/log_prob"),
    ],
)
def test_compare_reads_each_recipe_s_rows_as_that_scored_them(model, tmp_path, recipe, subcommand, flags, metric):
    run(recipe, subcommand, tmp_path / "a", "--model.name", model, *flags)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    found = call("compare", tmp_path / "a", tmp_path / "run", tmp_path / "b")
    assert found[f"setting_1/{metric}"] == pytest.approx(results(tmp_path / "a")[metric])
