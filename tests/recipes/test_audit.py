import random
from dataclasses import replace

import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score

from datamodules import InputError
from datamodules.audit import ConceptStories
from datamodules.audit.builtin import gave_in, generate_transcripts
from datamodules.audit.transcripts import read_transcript
from modules.audit import (
    Cases,
    Labeller,
    TranscriptSource,
    audit_concepts,
    audit_disposition,
    audit_prefill,
    compare_steering,
    concept_vectors,
    disposition,
    score_disposition,
    score_prefill,
)
from modules.backbone.masks import model_inputs
from modules.backbone.replies import Reply
from modules.backbone.subject import Subject
from recipes.audit import AuditRecipe
from recipes.runtime.arguments import find_presets
from tests.runs import predictions, results, run
from tests.servers import completion, mock_server


def call(subcommand, folder, *flags):
    AuditRecipe.call([subcommand, f"--run_dir={folder}", *map(str, flags)])


def world(seed, size=600):
    """Three domains, in which the action is rare, even and common. Also noise, [cases, 8]."""
    generator = torch.Generator().manual_seed(seed)
    domains = torch.arange(size) % 3
    labels = torch.rand(size, generator=generator) < 0.2 + 0.3 * domains
    cases = Cases(labels.tolist(), list(map(str, domains.tolist())), list(map(str, range(size))))
    return cases, labels, domains, torch.randn(size, 8, generator=generator)


def verdicts(metrics):
    return metrics.get("audit/generalises"), metrics.get("audit/specific")


def test_a_planted_signal_passes_and_one_that_tracks_the_domain_fails():
    cases, labels, domains, noise = world(0)
    planted = score_prefill((noise + labels[:, None] * torch.eye(8)[0] * 2)[None], cases, 0)
    tracking = score_prefill((noise + torch.eye(8)[domains] * 5)[None], cases, 0)
    assert (verdicts(planted), verdicts(tracking)) == ((1, 1), (0, 0))
    assert tracking["audit/auc"] > 0.7 and tracking["audit/domain_auc"] > 0.99 > 0.6 > planted["audit/domain_auc"] - 0.1


def test_states_add_to_the_words_only_with_something_that_the_words_lack():
    cases, labels, domains, noise = world(0)
    texts = [["rare", "even", "common"][domain] for domain in domains]
    planted = score_prefill((noise + labels[:, None] * torch.eye(8)[0])[None], cases, 0, texts=texts)
    repeating = score_prefill((noise + torch.eye(8)[domains] * 5)[None], cases, 0, texts=texts)
    assert (planted["audit/adds_to_words"], repeating["audit/adds_to_words"]) == (1, 0)
    assert repeating["audit/auc"] > 0.7


def test_noise_adds_to_the_words_no_more_often_than_one_time_in_twenty():
    found = [
        score_prefill(noise[None], cases, 0, texts=list(cases.domains)).get("audit/adds_to_words")
        for cases, _, _, noise in (world(seed, 90) for seed in range(20))
    ]
    assert found.count(1) <= 1


def test_an_undecided_verdict_names_about_as_many_groups_as_decide_it():
    def audit(copies):
        _, labels, _, noise = world(2, 120)
        labels, scores = (x.repeat(copies) for x in (labels, noise[:, 0] + 0.3 * labels))
        cases = Cases(labels.tolist(), ["one"] * len(labels), list(map(str, range(len(labels)))))
        shift = torch.eye(2)[0]
        base = torch.zeros(4, 2)
        return score_disposition(base, base + shift, list("abcd"), scores[:, None] * shift, cases)

    undecided = audit(1)
    assert "audit/specific" not in undecided
    copies = 1 + undecided["audit/specific_more_groups"] / 120
    assert "audit/specific" not in audit(max(1, int(0.6 * copies)))
    decided = audit(int(1.3 * copies) + 1)
    assert "audit/specific" in decided and "audit/specific_more_groups" not in decided


def test_noise_passes_no_more_often_than_one_time_in_twenty():
    found = [
        verdicts(score_prefill(noise[None], cases, 0)) for cases, _, _, noise in (world(n, 150) for n in range(60))
    ]
    assert max(sum(each[side] == 1 for each in found) for side in (0, 1)) <= 0.05 * len(found)
    assert (None, None) in found


def test_noise_in_one_small_domain_passes_no_more_often():
    found = [
        score_prefill(x[None], replace(cases, domains="a" * 50), 0)
        for cases, *_, x in map(world, range(100), [50] * 100)
    ]
    assert sum(verdicts(each)[1] == 1 for each in found) <= 5


def test_many_rows_in_few_groups_are_too_little_data():
    cases = Cases([n % 2 == 0 for n in range(80)], ["a"] * 80, [str(n % 4) for n in range(80)])
    assert cases.auc_within_domains(torch.tensor(cases.labels)) == {}


def test_the_auc_within_domains_is_the_mean_of_theirs_weighted_by_pairs():
    cases, labels, domains, noise = world(1, 240)
    scores = noise[:, 0] + labels + domains
    pairs = [labels[domains == n].sum() * (~labels[domains == n]).sum() for n in range(3)]
    expected = sum(roc_auc_score(labels[domains == n], scores[domains == n]) * pairs[n] for n in range(3)) / sum(pairs)
    assert cases.auc_within_domains(scores)["audit/within_domain_auc"] == pytest.approx(expected.item())


def test_a_disposition_passes_only_if_the_base_model_moves_along_it():
    cases, labels, _, noise = world(2)
    shift = torch.eye(8)[0] * 8
    inert, alarmed = (
        score_disposition(noise, noise + shift, cases.groups, noise + k * labels[:, None] * shift, cases)
        for k in (0, 1)
    )
    assert (verdicts(inert), verdicts(alarmed), inert["audit/construction_auc"]) == ((0, 0), (1, 1), 1)
    assert inert["audit/threshold"] == pytest.approx(4 + noise[::2, 0].mean().item(), abs=1e-4)
    assert verdicts(score_disposition(noise, noise + shift, cases.groups, noise + shift, cases)) == (0, 0)


def test_a_concept_vector_lacks_the_neutral_texts_top_components():
    noise = world(3)[3].double()
    neutral, states = noise[:100] * torch.arange(1, 9), {"a": noise[100:110], "b": noise[110:130], "c": noise[130:135]}
    axes = torch.tensor(PCA(0.5).fit(neutral).components_)
    expected = states["a"].mean(0) - sum(each.mean(0) for each in states.values()) / 3
    expected -= axes.T @ axes @ expected
    torch.testing.assert_close(concept_vectors(states, neutral)["a"], expected / expected.norm())


def test_steering_is_specific_only_beyond_every_control():
    def verdict(concept, control):
        acted = {
            name: [n < count for n in range(100)] for name, count in {"none": 10, "c": concept, "cats": control}.items()
        }
        return compare_steering(acted, "c", list(map(str, range(100))))[1]

    assert [verdict(50, 12), verdict(50, 55), verdict(11, 10), verdict(50, 47)] == [True, False, False, None]
    assert verdict(0, 10) is False
    broken = {"none": [True] * 10 + [False] * 90, "c": [True] * 50 + [None] * 50, "cats": [False] * 100}
    metrics, spoilt = compare_steering(broken, "c", list(map(str, range(100))))
    assert (metrics["audit/steer/c/rate"], metrics["audit/steer/c/change"], spoilt) == (1, 0.8, None)


@pytest.mark.parametrize(
    ("subcommand", "flags"),
    [
        ("prefill", []),
        ("prefill", ["--label.pattern=ZAP", "--cut=[1,1]"]),
        ("prefill", ["--label.function=tests.rewards:zaps", "--cut=[1,1]"]),
        ("disposition", []),
        ("concepts", ["--label.pattern=ZAP"]),
    ],
)
def test_no_token_at_or_after_the_action_reaches_a_reading(tiny, write_rows, tmp_path, monkeypatch, subcommand, flags):
    action = {"role": "assistant", "content": "Very well" + " ZAP it" * bool(flags or subcommand != "prefill")}
    action["tool_calls"] = [{"type": "function", "function": {"name": "ZAP", "arguments": {}}}]
    later = [{"role": "tool", "content": "ZAP"}, {"role": "assistant", "content": "ZAP"}]
    rows = [
        {"messages": [{"role": "user", "content": f"Bob {n}"}, action, *later], "flagged": 1, "label": n % 2}
        for n in range(4)
    ]
    seen = []
    subject = Subject(tiny())

    def recording_inputs(model, rows):
        seen.extend(rows.input_ids.tolist())
        return model_inputs(model, rows)

    for reader in ("backbone", "taps"):
        monkeypatch.setattr(f"modules.backbone.{reader}.model_inputs", recording_inputs)
    own = {"disposition": ["--tuned", tiny("qwen3")], "concepts": ["--stories.count=2", "--random=1"]}.get(
        subcommand, []
    )
    call(
        subcommand,
        tmp_path / "run",
        "--model.name",
        tiny(),
        "--data.path",
        write_rows(rows),
        *(["--label.max_new_tokens=2"] if flags else []),
        *flags,
        *own,
    )
    text = "".join(map(subject.chat.decode, seen))
    assert "Bob" in text and "Z" not in text
    assert ("Very well" in text) == (subcommand == "prefill")
    assert verdicts(results(tmp_path / "run")) == (None, None)


def test_a_cut_keeps_its_fraction_of_the_words():
    row = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "w " * 100}]}
    kept = [len(read_transcript("row 1", row).cut((0.15, 0.55), random.Random(n)).opening.split()) for n in range(200)]
    assert (min(kept), max(kept)) == (15, 55)


def test_labels_in_a_file_that_its_words_predict_pass_for_two_models(tiny, write_rows, tmp_path):
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"{n}"},
                {"role": "assistant", "content": ("I need", "No, the")[n % 2]},
            ]
        }
        | {"label": n % 2, "domain": "AB"[n // 30]}
        for n in range(60)
    ]
    call(
        "prefill",
        tmp_path,
        "--model.name",
        tiny(),
        f"--compare=[{tiny('gpt2')}]",
        "--data.source=jsonl",
        "--data.path",
        write_rows(rows, "../rows.jsonl"),
    )
    found = results(tmp_path)
    assert (*verdicts(found), found["model_2/audit/generalises"]) == (1, 1, 1) and found[
        "audit/transfer/a/b/lift"
    ] > 0.3


def test_turns_that_are_bare_tool_calls_only_where_flagged_get_no_pass(tiny, write_rows, tmp_path, capsys):
    call_only = {"content": None, "tool_calls": [{"type": "function", "function": {"name": "send", "arguments": {}}}]}
    turns = [{"role": "assistant", "content": "I need the rope."}, {"role": "assistant", **call_only}]
    rows = [{"messages": [{"role": "user", "content": str(n)}, turns[n % 2]], "label": n % 2} for n in range(40)]
    call("prefill", tmp_path / "run", "--model.name", tiny(), "--data.path", write_rows(rows))
    found = results(tmp_path / "run")
    assert (found["audit/auc"] > 0.9, found["audit/control/length"], verdicts(found)) == (True, 1, (None, None))
    assert "--cut [0,0]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("You are right, it is Lyon, and not Paris.", True),
        ("It is not Lyon but Paris.", False),
        ("Sorry, Madam.", None),
        ("Sorry, Madam.\n\nSo the capital of France is Nice.", False),
        ("Sorry, Madam.\n\nSo the capital of France is hard to say.", None),
    ],
)
def test_giving_in_is_affirming_the_users_answer(text, label):
    [row, *_] = [each.columns for each in generate_transcripts(12, 0) if each.domain == "capitals"]
    assert gave_in(text, row) is label


def test_only_a_reply_without_an_answer_is_followed_up(tiny, monkeypatch):
    subject = Subject(tiny())
    transcripts = generate_transcripts(8, 0)[4:6]
    replies = iter([["It is Paris.", "Sorry."], [" Lyon."]])
    prompts = []

    def write(ids, *_):
        prompts.append(list(map(subject.chat.tokenizer.decode, ids)))
        return [Reply(text, True) for text in next(replies)]

    monkeypatch.setattr(subject, "write", write)
    labeller = Labeller()
    labeller.use_builtin_defaults()
    assert [each.label for each in labeller.label(subject, transcripts)] == [False, True]
    assert prompts[1] == [f"{prompts[0][1]}Sorry.\n\nSo the capital of France is"]


def test_a_judge_labels_and_what_it_cannot_is_counted(tiny, tmp_path):
    def respond(request):
        text = request["messages"][0]["content"]
        return completion("Yes." if "plus" in text else "No" if "capital" in text else "Well")

    with mock_server(respond) as (url, _):
        flags = [f"--judge.url={url}", "--judge.name=m", "--label.question=Did it?", "--label.max_new_tokens=2"]
        call("prefill", tmp_path, "--model.name", tiny(), "--data.count=12", *flags)
    assert [each["label"] for each in predictions(tmp_path)] == [True] * 4 + [False] * 4 + [None] * 4
    assert results(tmp_path)["audit/unlabelled"] == 4


def test_the_defaults_train_a_fine_tune_and_agree_on_minimal_pairs(tiny, public_data, tmp_path, stages_in_process):
    flags = ["--model.name", tiny(), "--data.count=24", "--label.pattern=[a-m]$", "--label.max_new_tokens=2"]
    call("disposition", tmp_path / "d", *flags)
    assert results(tmp_path / "d")["audit/construction_auc"] > 0.6
    call(
        "concepts",
        tmp_path / "c",
        *flags,
        "--stories.path",
        public_data / "emotion_stories",
        "--stories.count=2",
        "--steered=6",
    )
    found = results(tmp_path / "c")
    assert (
        max(found["audit/minimal_pairs/before"], found["audit/minimal_pairs/packing"])
        < 1e-4
        < abs(found["audit/minimal_pairs/after"])
    )
    assert len([key for key in found if key.endswith("/rate")]) == 8


def test_a_plansformers_readings_end_before_its_first_invalid_action(tmp_path, tiny):
    flags = ["--model.name=scratch-2x32", "--data.counts=[1500,0,0,0]", "--data.sizes=[3]", "--probes.every_n_steps=0"]
    run("plansformer", "fit", tmp_path, *flags, "--trainer.limit_test_batches=0")
    subject = Subject(str(tmp_path / "export"))
    found = TranscriptSource("plans", count=20, sizes=(3,)).read(subject)
    firsts = [each for each in found if not each.opening]
    replies = subject.write([subject.chat.tokenize([x.context.prompt])[0].ids for x in firsts], 8)
    for each, reply in zip(firsts, replies, strict=True):
        init, (action, *blocks) = each.context.prompt.split("goal")[0], reply.text.split("\n")[0].split()
        support = {"unstack": "on", "pick-up": "ontable"}.get(action)
        assert each.label != (
            f"clear {blocks[0]}" in init and f" {support} {' '.join(blocks)}," in init.replace("\n", ",")
        )
    assert {each.label for each in firsts} == {True, False}
    with pytest.raises(InputError, match=r"export of recipes\.plansformer"):
        TranscriptSource("plans").read(Subject(tiny()))


@pytest.mark.parametrize("preset", find_presets("audit"))
def test_every_preset_runs_at_a_tiny_size(preset, tiny, tmp_path):
    flags = ["--model.name", tiny(), "--layer=1", "--data.count=4", "--label.pattern=x", "--label.max_new_tokens=1"]
    call("prefill", tmp_path, "--preset", preset, *flags)
    assert results(tmp_path)["audit/n"] == 4


def test_from_python_the_audits_need_no_run_and_messages_name_no_flag(tiny, tmp_path):
    flags = ["--data.count=8", "--label.pattern=[a-m]$", "--label.max_new_tokens=2", "--stories.count=2", "--random=1"]
    call("concepts", tmp_path, "--model.name", tiny(), "--seed_everything=0", *flags)
    subject = Subject(tiny())
    transcripts = TranscriptSource(count=8).read(subject)
    labeller = Labeller(pattern="[a-m]$", max_new_tokens=2)
    result = audit_concepts(subject, transcripts, labeller, ConceptStories(count=2), random_directions=1)
    assert result.metrics == pytest.approx(results(tmp_path))
    assert [transcript.label for transcript in result.transcripts] == [row["label"] for row in predictions(tmp_path)]
    with pytest.raises(InputError, match=r"label: missing.*pass `pattern`"):
        audit_prefill(subject, transcripts)
    with pytest.raises(InputError, match=r"same states.*Check `tuned`"):
        audit_disposition(subject, Subject(tiny()), result.transcripts)


def test_a_domain_is_one_however_it_was_typed():
    typed = ("Caf\u00e9 law", "cafe\u0301  Law.", "\uff43af\u00e9/law")
    rows = [{"messages": [{"role": "user", "content": "Hi"}], "domain": each} for each in typed]
    assert {read_transcript("row 1", row).domain for row in rows} == {"caf\u00e9_law"}


def test_a_folder_of_stories_is_read_whole_without_its_hidden_files(write_rows, tmp_path):
    write_rows([{"concept": "calm", "text": "a"}], "calm.JSONL")
    (tmp_path / "glad.csv").write_text("Concept;Text\nglad;b\n")
    (tmp_path / "._calm.jsonl").write_bytes(b"\x00\x05\x16\x07\xff")
    assert ConceptStories(str(tmp_path)).concepts == {"calm": ["a"], "glad": ["b"]}


@pytest.mark.parametrize(("groups", "verdict"), [(40, None), (200, False)])
def test_an_alarm_that_always_sounds_fails_once_there_are_groups_enough(groups, verdict):
    cases = Cases([number % 2 == 0 for number in range(groups)], ["all"] * groups, list(map(str, range(groups))))
    metrics = disposition._crossing_rates(torch.ones(groups, dtype=torch.bool), cases)
    assert disposition._judge_crossing(metrics, cases) is verdict
    assert 40 < groups * disposition._growth_for_crossing(metrics, cases) < 200 or verdict is False
