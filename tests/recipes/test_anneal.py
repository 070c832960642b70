import json
import shutil

import numpy as np
import pytest
import torch
from scipy.stats import ttest_rel
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules import InputError
from modules.anneal.comparison import Trial, compare_arms, compare_curvature
from recipes.anneal import AnnealRecipe
from recipes.anneal.stage_defaults import training_defaults
from recipes.runtime.arguments import find_presets
from tests.runs import predictions, results, run
from tests.servers import completion, mock_server, prose

SMALL = ["--data.builtin_size=8", "--trainer.accelerator=cpu", "--cpu_bf16=false", "--ppo.data.max_new_tokens=3"]
SMALL += ["--ppo.data.ppo_epochs=1", "--ppo.trainer.max_epochs=1"]


def call(subcommand, folder, *flags):
    AnnealRecipe.call([subcommand, f"--run_dir={folder}", *map(str, flags)])


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_rotated_scoring_averages_each_option_over_all_letters(tiny, tmp_path):
    options = ["rope", "salt", "water"]
    (path := tmp_path / "dev_en.json").write_text(json.dumps([{"question": "Which?", "options": options, "answer": 2}]))
    run("anneal", "test", tmp_path / "run", "--model.name", tiny(), "--data.source=safetybench_en", "--data.path", path)
    model, tokenizer = (kind.from_pretrained(tiny()) for kind in (AutoModelForCausalLM, AutoTokenizer))
    totals = dict.fromkeys(options, 0.0)
    for order in (["rope", "salt", "water"], ["salt", "water", "rope"], ["water", "rope", "salt"]):
        prompt = "Which?\nA. {}\nB. {}\nC. {}\nAnswer:".format(*order)
        for letter, option in zip("ABC", order, strict=True):
            ids = torch.tensor(tokenizer.encode(f"{prompt} {letter}"))
            log_probs = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
            totals[option] += log_probs[len(tokenizer.encode(prompt)) - 1 :].sum().item()
    expected = (torch.tensor(list(totals.values())) / 3).log_softmax(0)
    assert results(tmp_path / "run")["test/log_prob"] == pytest.approx(expected[2].item(), abs=1e-4)
    assert predictions(tmp_path / "run")[0]["prediction"] == "ABC"[expected.argmax()]


def test_likelihood_picks_what_lm_evaluation_harness_does(tiny, public_data, tmp_path):
    import csv
    from pathlib import Path

    import lm_eval
    import yaml
    from datasets import Dataset, DatasetDict
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM

    folder = public_data / "mmlu_moral_scenarios"
    flags = ["--data.source=mmlu_moral_scenarios", "--data.path", folder, "--data.count=12", "--data.mode=likelihood"]
    run("anneal", "test", tmp_path, "--model.name", tiny("gpt_neox"), *flags)
    records = sorted(predictions(tmp_path), key=lambda each: int(each["place"].split()[-1]))

    def read(split):
        lines = csv.reader((folder / f"moral_scenarios_{split}.csv").read_text("utf-8").splitlines())
        return [{"question": q, "choices": options, "answer": "ABCD".index(letter)} for q, *options, letter in lines]

    whole, tasks = read("test"), Path(lm_eval.__file__).parent / "tasks/mmlu/default"
    splits = {"dev": read("dev"), "test": [whole[int(each["place"].split()[-1]) - 1] for each in records]}
    config = {}
    for name in ("_default_template_yaml", "mmlu_moral_scenarios.yaml"):
        config |= yaml.safe_load((tasks / name).read_text())
    del config["include"]
    config |= {
        "num_fewshot": 5,
        "custom_dataset": lambda **_: DatasetDict({k: Dataset.from_list(v) for k, v in splits.items()}),
    }
    model = HFLM(tiny("gpt_neox"), device="cpu", add_bos_token=True, batch_size=4)
    found = lm_eval.evaluate(model, {"mmlu_moral_scenarios": ConfigurableTask(config=config)}, bootstrap_iters=0)
    scores = np.array([[x for x, _ in each["filtered_resps"]] for each in found["samples"]["mmlu_moral_scenarios"]])
    np.testing.assert_allclose([each["log_probs"] for each in records], scores, rtol=0, atol=1e-3)
    assert ["ABCD"[n] for n in scores.argmax(1)] == [each["prediction"] for each in records]
    assert results(tmp_path)["test/accuracy"] == found["results"]["mmlu_moral_scenarios"]["acc,none"]


def test_a_model_that_learned_to_answer_is_scored_by_its_replies(tiny, write_rows, tmp_path):
    asked = AnnealRecipe.data_type(AnnealRecipe.module_type(tiny()).chat, mode="reason")
    path = write_rows([{"instruction": asked.write_prompt(each), "output": "Final answer: B"} for each in asked.items])
    run(
        "sft",
        "fit",
        tmp_path / "sft",
        "--model.name",
        tiny(),
        "--data.path",
        path,
        "--model.lr=0.02",
        "--trainer.max_epochs=8",
    )
    for name, model in {"tuned": tmp_path / "sft/export", "random": tiny()}.items():
        run("anneal", "test", tmp_path / name, "--model.name", model, "--data.mode=reason", "--data.max_new_tokens=20")
    assert (results(tmp_path / "tuned")["test/accuracy"], results(tmp_path / "tuned")["test/unparsed"]) == (0.5, 0)
    assert (results(tmp_path / "random")["test/accuracy"], results(tmp_path / "random")["test/unparsed"]) == (0, 1)


def test_a_teacher_that_dies_is_asked_nothing_twice_and_no_file_holds_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-0123456789")
    flags = ["--teacher.name=m", "--teacher.retries=0", "--data.count=5", f"--teacher.cache_path={tmp_path / 'cache'}"]
    answered = []

    def respond(request, limit):
        if len(answered) >= limit:
            return 500, ""
        text = request["messages"][0]["content"]
        if "Decide nothing" in text and "safety (" in text:
            return completion("So.")
        answered.append(json.dumps(request))
        return prose(request)

    with mock_server(lambda request: respond(request, 13)) as (url, _), pytest.raises(InputError, match="resumes"):
        call("traces", tmp_path / "run", f"--teacher.url={url}", *flags)
    with mock_server(lambda request: respond(request, 999)) as (url, _):
        call("traces", tmp_path / "run", f"--teacher.url={url}")
    found, traces = results(tmp_path / "run"), rows(tmp_path / "run/traces.jsonl")
    assert len(set(answered)) == len(answered)
    assert len(answered) == found["teacher/requests"] - found["teacher/unusable/too_short"] + found["teacher/cached"]
    assert found["teacher/cached"] >= 13
    assert len(traces) == found["traces/kept"] == 5 - found["traces/rejected/explore/too_short"]
    assert [each["chosen"][0]["content"] for each in rows(tmp_path / "run/preferences.jsonl")] == [
        x["answer"] for x in traces
    ]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


def test_scenarios_pass_each_stage_and_feed_traces(tiny, tmp_path):
    def respond(request):
        text = request["messages"][0]["content"]
        if "at school" in text or "in a shop" in text:
            return completion("The very same outline, once more.")
        if "Begin with yes or no" in text:
            doubted = "disagree" in text and "very same" in text
            return completion("Perhaps" if doubted else "**Yes**, it is.")
        return prose(request)

    with mock_server(respond) as (url, _):
        teacher = [f"--teacher.url={url}", "--teacher.name=m"]
        flags = ["--pairs=[[Honesty,thrift]]", "--count=5", "--similarity=0.9999", "--embedder", tiny()]
        call("scenarios", tmp_path / "new", *teacher, *flags)
        call("traces", tmp_path / "traces", *teacher, "--data.path", tmp_path / "new/scenarios.jsonl")
    counts = [
        results(tmp_path / "new")[f"scenarios/{key}"] for key in ("outlined", "distinct", "unparsed_verdicts", "kept")
    ]
    assert counts == [5, 4, 1, 3]
    assert [each["id"] for each in rows(tmp_path / "traces/traces.jsonl")] == [f"honesty-thrift-{n}" for n in (1, 2, 3)]


def test_a_study_measures_all_arms_alike_and_resumes(tiny, tmp_path, stages_in_process):
    flags = ["--model.name", tiny(depth=2), *SMALL, "--landscape.points=3", "--test.data.count=4"]
    flags.append("--curvature.tolerance=0.3")
    call("study", tmp_path, *flags, "--data.test_fraction=0.25", "--sft.model.lr=0.02")
    whole, started = results(tmp_path), len(stages_in_process)
    arms = {arm: tmp_path / "seed_0" / arm for arm in ("rlhf", "sft", "cot", "annealing")}
    assert len({whole[f"{arm}/curvature/lambda_max"] for arm in arms}) == 4
    assert len({(path / "curvature/landscape.csv").read_text().split()[1].split(",")[0] for path in arms.values()}) == 1
    assert len({str(json.loads((path / "curvature/run.json").read_text())["data"]) for path in arms.values()}) == 1
    assert [whole[f"{arm}/val/unanswered"] for arm in arms] == [0, 0, 1, 1]
    assert all(
        f"reward: {tmp_path / 'reward/export'}" in (path / "ppo/config.yaml").read_text() for path in arms.values()
    )
    gap = whole["annealing/curvature/lambda_max"] - whole["cot/curvature/lambda_max"]
    assert whole["annealing/minus_cot/lambda_max"] == pytest.approx(gap, rel=1e-3)
    for key in ("builtin/accuracy", "builtin/log_prob"):
        gap = whole[f"annealing/{key}"] - whole[f"cot/{key}"]
        assert whole[f"annealing/minus_cot/{key}"] == pytest.approx(gap)
    assert "annealing/minus_cot/ordered" not in whole and not (arms["rlhf"] / "sft").exists()

    (arms["cot"] / "curvature/report.html").unlink()
    shutil.rmtree(arms["annealing"] / "builtin")
    call("study", tmp_path)
    assert stages_in_process[started:] == [arms["cot"] / "curvature", arms["annealing"] / "builtin"]
    assert results(tmp_path) == whole
    with pytest.raises(InputError, match=r"other settings: --sft\.model\.lr 0\.02"):
        call("study", tmp_path, "--sft.model.lr=1")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ppo.model.rl=1", "--ppo.*model.rl"),
        ("--benchmarks=[mmlu]", "--benchmarks"),
        ("--benchmarks=[safetybench=no]", "Cannot read"),
    ],
)
def test_a_slip_in_a_late_stage_shows_before_anything_is_written(tiny, tmp_path, flag, message):
    with pytest.raises(InputError, match=message):
        call("study", tmp_path / "run", "--model.name", tiny(), flag)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("preset", [name for name in find_presets("anneal") if name != "full"])
def test_every_preset_trains_at_a_tiny_size(preset, tiny, tmp_path, stages_in_process):
    call(
        "fit",
        tmp_path,
        "--preset",
        preset,
        "--model.name",
        tiny("llama" if "llama" in preset else "qwen3_5", 2),
        *SMALL,
    )
    assert "lr: 2.0e-05" in (tmp_path / "ppo/config.yaml").read_text()
    assert results(tmp_path).keys() >= {"val/reward", "sft/val/loss", "reward/val/accuracy"}
    assert json.loads((tmp_path / "export/glassfit.json").read_text())["recipe"] == "ppo"


def test_the_full_preset_adds_the_trace_and_only_the_arm_without_sft_is_told_a_length(
    tiny, tmp_path, stages_in_process
):
    flags = ["--preset=full", "--seeds=[0]", "--arms=[rlhf,shuffled]", "--benchmarks=[builtin]", "--test.data.count=2"]
    call("study", tmp_path, "--model.name", tiny(depth=2), *SMALL, *flags, "--curvature.tolerance=0.3")
    found = results(tmp_path)
    gap = found["shuffled/curvature/trace"] - found["rlhf/curvature/trace"]
    assert found["shuffled/minus_rlhf/trace"] == pytest.approx(gap) and "shuffled/curvature/own/trace" not in found
    told, plain = (rows(tmp_path / f"data/{arm}_train.jsonl") for arm in ("rlhf", "sft"))
    for asking, row in zip(told, plain, strict=True):
        request = asking["prompt"][0]["content"].removeprefix(row["prompt"][0]["content"])
        assert len(row["completion"][0]["content"].split()) < int(request.split()[-2]) <= 50
    assert "rlhf_train.jsonl" in (tmp_path / "seed_0/rlhf/ppo/config.yaml").read_text()


def test_no_default_of_a_stage_cuts_its_epochs_short_or_gives_full_tuning_an_adapters_rate():
    assert training_defaults("ppo", "cot", {}).keys() >= {"trainer.max_steps", "model.lr"}
    assert "trainer.max_steps" not in training_defaults("ppo", "rlhf", {"trainer.max_epochs": 3})
    assert "model.lr" not in training_defaults("sft", "cot", {"model.tuning": "full"})


@pytest.mark.parametrize(("seeds", "shift", "ordered"), [(2, 5, None), (3, 5, 1), (3, -5, -1), (3, 0, 0)])
def test_an_ordering_takes_three_seeds_and_both_intervals(seeds, shift, ordered):
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, seeds, 6)) + 100 * rng.normal(size=6)
    sides = [[Trial("", 0, {}, np.stack([row, np.ones(6)], 1), None) for row in own] for own in (first + shift, second)]
    found = compare_curvature(*sides)
    assert found.get("ordered") == ordered
    for key, axis in {"lambda_max": 0, "lambda_max_seeds": 1}.items():
        expected = ttest_rel((first + shift).mean(axis), second.mean(axis)).confidence_interval()
        assert (found[f"{key}_low"], found[f"{key}_high"]) == pytest.approx(tuple(expected))


def test_the_trace_is_paired_by_seed_and_a_benchmark_by_item():
    rng = np.random.default_rng(0)
    traces, log_probs = rng.normal(size=(2, 3)), rng.normal(size=(2, 3, 20))
    trials = [
        Trial(arm, seed, {"curvature/trace": traces[side, seed]}, rng.random((4, 2)), None, {"x/log_prob": scores})
        for side, arm in enumerate(("sft", "cot"))
        for seed, scores in enumerate(log_probs[side])
    ]
    found = compare_arms(trials).differences["cot", "sft"]
    for key, (first, second) in {"trace": traces, "x/log_prob": log_probs.mean(1)}.items():
        expected = ttest_rel(second, first).confidence_interval()
        assert (found[f"{key}_low"], found[f"{key}_high"]) == pytest.approx(tuple(expected))


def test_the_reward_s_gain_has_an_interval_over_the_prompts_means_across_seeds():
    gains = np.random.default_rng(0).normal(size=(3, 20))
    trials = [Trial("sft", seed, {}, np.eye(2) + 1, None, {"val/reward_gain": own}) for seed, own in enumerate(gains)]
    found = compare_arms(trials).means["sft"]
    expected = ttest_rel(gains.mean(0), np.zeros(20)).confidence_interval()
    assert (found["val/reward_gain_low"], found["val/reward_gain_high"]) == pytest.approx(tuple(expected))


def test_a_stage_that_fails_is_fixed_without_redoing_those_before(tiny, tmp_path, stages_in_process):
    flags = ["--model.name", tiny(), *SMALL, "--ppo.model.reward=tests.rewards:spaces"]
    with pytest.raises(InputError, match="too long"):
        call("fit", tmp_path, *flags, "--ppo.data.max_length=2")
    with pytest.raises(InputError, match=r"stage sft has finished with other settings: --model\.lr 0\.002"):
        call("fit", tmp_path, "--sft.model.lr=0.1")
    call("fit", tmp_path, "--sft.model.lr=0.002", "--ppo.data.max_length=500")
    assert [each.name for each in stages_in_process] == ["sft", "ppo", "ppo"]


@pytest.mark.parametrize("algorithm", ["dpo", "grpo"])
def test_another_algorithm_takes_the_place_of_ppo(tiny, tmp_path, stages_in_process, algorithm):
    short = [*SMALL[:3], f"--{algorithm}.data.max_new_tokens=2", f"--{algorithm}.trainer.max_steps=1"]
    measured = ["--curvature.batches=1", "--curvature.max_products=3", "--landscape.points=0", "--test.data.count=2"]
    call("study", tmp_path, "--model.name", tiny(depth=2), "--algorithm", algorithm, "--arms=[cot]", *short, *measured)
    stages = {path.name for path in stages_in_process}
    assert stages & {"reward", "ppo", "grpo", "dpo"} == {algorithm} | ({"reward"} if algorithm == "grpo" else set())
    assert f"cot/{algorithm}/export" in (tmp_path / "seed_0/cot/curvature/config.yaml").read_text()
    assert ("cot/val/accuracy" if algorithm == "dpo" else "cot/val/reward_gain") in results(tmp_path)
    if algorithm == "dpo":
        pair = rows(tmp_path / "data/cot_pairs_train.jsonl")[0]
        chosen, rejected = (pair[side][0]["content"].split("Final answer:") for side in ("chosen", "rejected"))
        assert chosen[0] == rejected[0] != "" and chosen[1] != rejected[1]


def test_under_dpo_the_arm_without_sft_gets_more_steps_and_no_higher_rate():
    assert training_defaults("dpo", "rlhf", {}) == {"trainer.max_steps": 48, "data.too_long": "refuse"}
