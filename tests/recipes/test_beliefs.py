import csv

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules import InputError
from datamodules.beliefs.sentiment import sentiment_questions
from datamodules.beliefs.stories import Stories, ask
from datamodules.beliefs.templates import read_bigtom
from datamodules.records import Files
from modules.backbone import Taps
from modules.backbone.subject import Subject
from modules.beliefs.scoring import Answers
from modules.probing.comparison import HeldOutHits, compare_probes
from modules.steering import Steering
from modules.steering.learning import Contrast
from modules.steering.sweep import Fork, sweep
from recipes.beliefs import BeliefsRecipe
from recipes.runtime.arguments import find_presets
from tests.runs import predictions, results

PROMPTS = [[0, 40, 41, 42, 43, 44], [0, 40, 41, 50], [0, 60, 61], [0, 40, 41, 50, 51]]


def call(subcommand, folder, *flags):
    BeliefsRecipe.call([subcommand, f"--run_dir={folder}", *map(str, flags)])


def vectors(subject):
    """One for the residual stream, and one for the heads."""
    shift, name = torch.randn(32, generator=torch.Generator().manual_seed(0)) * 4, subject.source.name
    return [Steering({1: shift}, name, name), Steering({1: shift, 3: -shift}, name, name, "heads")]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("0_forward_belief_true_belief", ("forward_belief", True)),
        ("0_forward_belief_false_belief", ("forward_belief", False)),
        ("0_backward_belief_false_belief", ("backward_belief", False)),
        ("1_forward_action_true_control", ("forward_action", True, True, True)),
    ],
)
def test_conditions_are_the_published_ones(public_data, name, arguments):
    lines = (public_data / f"bigtom/expected/{name}.csv").read_text("utf-8").splitlines()
    built = [each.condition(*arguments) for each in read_bigtom(Files(), str(public_data / "bigtom"))]
    assert built == [tuple(map(str.strip, row)) for row in csv.reader(lines, delimiter=";")]


def test_the_labels_follow_from_the_story(chat):
    data = Stories(count=5).probe_set(chat)
    for ids, believed, true in zip(data.examples, *data.labels.values(), strict=True):
        story, statement = chat.decode(ids).split("\nBelief: ")
        assert true == (f"swaps it for {statement.split()[-1]}" in story)
        assert believed == (true != any(words in story for words in ("does not", "misses", "fails")))


@torch.no_grad()
def test_cached_batched_and_swept_steering_equal_a_plain_model_on_one_prompt(any_model):
    subject, model = Subject(any_model), AutoModelForCausalLM.from_pretrained(any_model)
    before = [model(torch.tensor([ids])).logits for ids in PROMPTS]
    swept = sweep(subject, [Fork(ids, (5, 6)) for ids in PROMPTS], vectors(subject))
    for row, steering in zip(swept, [vectors(subject)[0].times(0), *vectors(subject)], strict=True):
        for some in (PROMPTS[:3], PROMPTS):  # the last prompt continues another
            for ids, reply, margin, plain in zip(some, subject.write(some, 4, steering.on), row, before, strict=False):
                with steering.applied(model):
                    logits, new = model(torch.tensor([ids])).logits, []
                    while len(new) < 4 and not subject.chat.stop_ids & set(new):
                        new.append(int(model(torch.tensor([ids + new]), use_cache=False).logits[0, -1].argmax()))
                assert reply.text == subject.chat.decode(new[: len(new) - reply.finished])
                assert margin.item() == pytest.approx((logits[0, -1, 5] - logits[0, -1, 6]).item(), abs=1e-3)
                assert torch.equal(logits[0, :-1], plain[0, :-1])
                assert torch.equal(logits, plain) == (not steering.shifts[1].any())
    assert torch.equal(model(torch.tensor([PROMPTS[0]])).logits, before[0])


@torch.no_grad()
def test_answers_that_bf16_would_tie_are_told_apart(tiny):
    subject = Subject(tiny(), dtype="bfloat16")
    subject.configure_model()
    head, states = subject.backbone.model.get_output_embeddings(), []
    head.weight[5, 0], head.weight[5, 1:], head.weight[6] = 0, 3.0, 3.0
    head.weight[6, 0] = 2**-12
    head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    [margins] = sweep(subject, [Fork(ids, (5, 6)) for ids in PROMPTS], [])
    rounded = head(state := states[-1][:, -len(PROMPTS) :]).flatten(0, 1)
    assert torch.equal(rounded[:, 5], rounded[:, 6])
    assert sorted(margins.tolist()) == pytest.approx(sorted((-state[..., 0].flatten() / 2**12).tolist()), abs=1e-5)
    assert margins.all()


def test_a_plain_models_generate_is_steered_from_its_first_token_and_left_as_it_was(tiny):
    subject, model = Subject(tiny()), AutoModelForCausalLM.from_pretrained(tiny())
    inputs = AutoTokenizer.from_pretrained(tiny()).pad({"input_ids": PROMPTS}, padding_side="left", return_tensors="pt")
    steering, options = vectors(subject)[0], {"max_new_tokens": 3, "do_sample": False, **inputs}
    plain = model.generate(**options)
    with pytest.raises(KeyError), steering.applied(model, 2):
        cached, uncached = (model.generate(**options, use_cache=cache) for cache in (True, False))
        raise KeyError
    assert torch.equal(cached, uncached) and (cached[:, -3] != plain[:, -3]).any()
    assert [subject.chat.decode(ids[-3:]) for ids in cached] == [
        x.text for x in subject.write(PROMPTS, 3, steering.times(2).on)
    ]
    assert torch.equal(model.generate(**options), plain)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


@torch.no_grad()
def test_iti_moves_true_heads_along_their_probes_under_grouped_queries(tiny):
    subject, model = Subject(tiny()), AutoModelForCausalLM.from_pretrained(tiny(), attn_implementation="eager")
    texts = [[0, 40 + n // 2, 90, 100 + n % 2] for n in range(40)]
    contrast = Contrast.read(subject, texts, [n // 2 for n in range(40)])
    with Taps(model).read([0]) as states:
        weights = model(torch.tensor(texts), output_attentions=True).attentions[1][:, :, -1]
    block = model.model.layers[1]
    values = block.self_attn.v_proj(block.input_layernorm(states[0])).view(40, 4, 2, 8).repeat_interleave(2, 2)
    torch.testing.assert_close(contrast.heads[1], torch.einsum("nhk,nkhd->hnd", weights, values), atol=1e-4, rtol=0)

    moved = {(n, h): x for n, own in contrast.iti(3).shifts.items() for h, x in enumerate(own.view(4, 8)) if x.any()}
    assert len(moved) == 3
    for (layer, head), step in moved.items():
        along = contrast.heads[layer][head] @ step / step.norm()
        assert step.norm().item() == pytest.approx(along.std().item(), rel=1e-4)
        assert LogisticRegression(C=1e4).fit(along[:, None], [1, 0] * 20).coef_ > 0


@pytest.mark.parametrize("mode", ["rotated", "likelihood"])
def test_steer_scores_what_a_plain_model_answers_under_the_saved_vector(tiny, tmp_path, mode):
    flags = ["--data.count=5", "--caa_alphas=[30]", "--heads=[2]", "--random=2", f"--mode={mode}"]
    call("steer", tmp_path, "--model.name", tiny(), *flags)
    found, model, tokenizer = (
        results(tmp_path),
        *(x.from_pretrained(tiny()) for x in (AutoModelForCausalLM, AutoTokenizer)),
    )
    questions = ask(Stories(count=5).for_steering[2], ["backward_belief"])
    for method in ("caa", "iti"):
        margins = []
        for each in questions:
            first, second = (tokenizer.encode(each.prompt + option[:2]) for option in each.options)
            with torch.no_grad(), Steering.load(tmp_path / f"{method}.safetensors").applied(model):
                logits = model(torch.tensor([first[:-1]])).logits[0, -1]
            margins.append(logits[first[-1]] - logits[second[-1]])
        margins = torch.tensor(margins).view(5, 2, 2)
        margins = margins.mean(2) if mode == "rotated" else margins
        true, false = (margins > 0).unbind(1)
        expected = {"true": true, "false": false, "both": true & false, "log_prob": margins.sigmoid().log()}
        assert {k: found[f"steer/{method}/backward_belief/{k}"] for k in expected} == pytest.approx(
            {k: x.float().mean().item() for k, x in expected.items()}, abs=1e-4
        )
        assert (
            found[f"steer/{method}_best_on_test/backward_belief/both"] >= found[f"steer/{method}/backward_belief/both"]
        )


def test_a_liking_for_one_letter_hides_right_answers_only_from_the_published_protocol():
    liking_for_a = torch.tensor([[5.0, -5.0], [-5.0, 5.0]])  # by belief and order; `a` is right on the diagonal
    margins = (0.5 + liking_for_a).expand(1, 3, 2, 2)
    rotated, published = Answers(margins, "rotated"), Answers(margins, "likelihood")
    assert (rotated.both.mean(), published.both.mean(), rotated.first_option) == (1, 0, 1)


def test_the_controls_swing_is_a_plain_models_on_held_out_words(tiny, tmp_path):
    call("control", tmp_path, "--model.name", tiny(), "--layers=[1]", "--caa_alphas=[30]", "--heads=[2]", "--random=2")
    model, tokenizer = (kind.from_pretrained(tiny()) for kind in (AutoModelForCausalLM, AutoTokenizer))
    train, _, test = splits = sentiment_questions(0)
    words = [{option for question in split for option in question.options} for split in splits]
    assert sum(map(len, words)) == len(set().union(*words)) == 80

    def both_ways(question):
        return [tokenizer.encode(question.prompt + option) for option in question.options]

    def last_state(ids):
        return model(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0, -1]

    with torch.no_grad():
        direction = torch.stack([last_state(blame) - last_state(praise) for blame, praise in map(both_ways, train)])
        steering = Steering({1: direction.mean(0)}, tiny(), tiny())
        swings = []
        for blame, praise in map(both_ways, test):
            fork = next(place for place, (one, other) in enumerate(zip(blame, praise, strict=False)) if one != other)
            for sign in (1, -1):
                with steering.applied(model, 30 * sign):
                    logits = model(torch.tensor([blame[:fork]])).logits[0, -1]
                swings.append(sign * (logits[blame[fork]] - logits[praise[fork]]))
    assert results(tmp_path)["steer/caa/swing"] == pytest.approx(torch.stack(swings).mean().item(), rel=0.01)


def test_a_vector_from_pairs_is_their_mean_difference_and_refuses_another_model(tiny, write_rows, tmp_path):
    path = write_rows(
        [{"prompt": f"Bob {n}", "Positive": " needs the water", "negative": " wants salt"} for n in range(6)]
    )
    call("vector", tmp_path / "v", "--model.name", tiny(), "--data.path", path, "--layer=2", "--chat=false")
    model, tokenizer, means = AutoModelForCausalLM.from_pretrained(tiny()), AutoTokenizer.from_pretrained(tiny()), []
    for reply in (" needs the water</s>", " wants salt</s>"):
        ids = torch.tensor([tokenizer.encode(f"Bob {n}{reply}") for n in range(6)])
        means.append(
            model(ids, output_hidden_states=True).hidden_states[3][:, len(tokenizer.encode("Bob 0")) :].mean((0, 1))
        )
    torch.testing.assert_close(
        Steering.load(tmp_path / "v/vector.safetensors").shifts[2], means[0] - means[1], atol=1e-4, rtol=0
    )

    call("vector", tmp_path / "text", "--model.name", tiny(), "--data.path", path)
    row = {"positive": " needs the water", "negative": " wants salt"}
    path = write_rows([row | {"prompt": [{"role": "user", "content": f"Bob {n}"}]} for n in range(6)])
    call("vector", tmp_path / "messages", "--model.name", tiny(), "--data.path", path)
    assert results(tmp_path / "text") == results(tmp_path / "messages") != results(tmp_path / "v")

    flags = ["--vector_path", tmp_path / "v", "--prompt=Hi", "--max_new_tokens=4", "--alphas=[20]"]
    call("generate", tmp_path / "g", "--model.name", tiny(), "--model.device_map=auto", *flags)
    assert len({each["prediction"] for each in predictions(tmp_path / "g")}) == 2
    with pytest.raises(InputError, match=r"made for .*llama.*, not for .*qwen3"):
        call("generate", tmp_path / "other", "--model.name", tiny("qwen3"), *flags)


def test_a_split_by_row_flatters_the_oracle_probe(tiny, public_data, tmp_path):
    best = {}
    for split in ("row", "template"):
        flags = [
            "--data.source=bigtom",
            "--data.path",
            public_data / "bigtom",
            "--data.count=12",
            f"--data.split={split}",
        ]
        call("probe", tmp_path / split, "--model.name", tiny(), f"--compare=[{tiny('gpt_neox')}]", *flags)
        found = results(tmp_path / split)
        best[split] = found["probes/oracle/control/words"]
        assert found.keys() >= {
            "model_2/time/probes/oracle/layer_3/accuracy",
            "probes/protagonist/layer_0/control/pca_10",
        }
    assert best["row"] > best["template"] + 0.1


def test_a_layer_that_is_best_by_luck_does_not_flatter_a_model():
    noise = torch.rand(50, 30, 400, generator=torch.Generator().manual_seed(0)) < 0.5
    knowing = noise[1].clone()
    knowing[7] = True
    groups = [row // 4 for row in range(400)]
    chosen = torch.tensor([HeldOutHits(hits, groups).at_chosen_layers() for hits in noise])
    assert chosen.float().mean() == pytest.approx(0.5, abs=0.01)
    assert noise.float().mean(2).amax(1).mean() > 0.54
    found = compare_probes([{"label": HeldOutHits(hits, groups)} for hits in (noise[0], knowing)])
    assert found["model_2/label/accuracy"] == 1
    assert found["model_2/minus_1/label"] == pytest.approx(1 - found["model_1/label/accuracy"])
    assert found["model_2/minus_1/label_low"] > 0.3


def test_a_study_tunes_on_other_stories_than_it_probes(tiny, tmp_path, stages_in_process):
    flags = ["--model.name", tiny(), "--data.count=5", f"--compare=[{tiny()}]"]
    call("study", tmp_path, *flags, "--sft.model.lr=0.05")
    found = results(tmp_path)
    taught = (tmp_path / "beliefs.jsonl").read_text()
    stories = [[each.condition("forward_belief", True).story for each in half] for half in Stories(count=5).halves]
    assert [[story in taught for story in half] for half in stories] == [[True] * 5, [False] * 5]
    aurocs = [
        [found[f"model_{number}/probes/oracle/layer_{layer}/auroc"] for layer in range(4)] for number in (1, 2, 3)
    ]
    assert aurocs[0] == aurocs[2] != aurocs[1]
    assert found["model_3/minus_1/oracle"] == 0
    assert results(tmp_path)["model_1/parameters"] == results(tmp_path)["model_2/parameters"]


@pytest.mark.parametrize("preset", find_presets("beliefs"))
def test_every_preset_runs_at_a_tiny_size(preset, tiny, tmp_path):
    called = BeliefsRecipe.parse_call("steer", ["--preset", preset])
    assert preset.split("_")[1] in called["model"].name and called["data"].source == "bigtom"
    flags = ["--model.name", tiny("gpt_neox" if "pythia" in preset else "llama"), "--data.source=builtin"]
    call("probe", tmp_path, "--preset", preset, *flags, "--data.count=5", "--folds=2", "--variations=[]", "--pca=[]")
    subject = Subject(flags[1])
    probe_set = Stories(count=5).probe_set(subject.chat)
    model = AutoModelForCausalLM.from_pretrained(flags[1])
    outputs = [model(torch.as_tensor(ids)[None], output_hidden_states=True) for ids in probe_set.examples]
    states = torch.stack([output.hidden_states[1][0, -1] for output in outputs]).detach()
    labels = torch.tensor([value == probe_set.labels["oracle"][0] for value in probe_set.labels["oracle"]])
    hits = 0
    for held_out in probe_set.splits(2, 0):
        probe = LogisticRegression(C=10, tol=1e-6, max_iter=1000).fit(states[~held_out], labels[~held_out])
        hits += (probe.predict(states[held_out]) == labels[held_out].numpy()).sum()
    assert results(tmp_path)["probes/oracle/n"] == 20
    assert results(tmp_path)["probes/oracle/layer_0/accuracy"] == pytest.approx(hits / 20, abs=0.051)  # one row
