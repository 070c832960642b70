"""Tracing, speaking and the baselines."""

import csv
import re
from collections import Counter
from dataclasses import replace
from typing import get_args

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from datamodules import InputError
from datamodules.client import Unusable
from datamodules.tom import Question, Scene, ToMDataModule
from datamodules.tom.builtin import generate_scenes
from datamodules.tom.contexts import Context, contexts_in, draw_contexts
from datamodules.tom.offers import offer_fits
from datamodules.tom.rating import read_score, write_sheet
from datamodules.tom.scene import by_conversation, speakers_in
from datamodules.tom.typed import parse_dialogue
from modules.costom import Agent, Answered
from modules.costom.bridge import Method
from modules.costom.scoring import score_answers
from modules.costom.tracing import TracingScenes, sweep_read_layers, trace_routes
from recipes.costom import CoSToMRecipe
from tests.runs import UNWATCHED, predictions, results, run
from tests.servers import completion, mock_server

SCENES = generate_scenes("test", 4, 0)
CONTEXTS = draw_contexts(SCENES, 4, 0)
SMALL = ["--data.builtin_sizes=[3,2,4]"]


def call(subcommand, folder, *flags):
    CoSToMRecipe.call([subcommand, f"--run_dir={folder}", *SMALL, *map(str, flags)])


def test_cached_equals_uncached_and_batched_equals_single(any_model):
    agent = Agent(any_model, read_layer=2, write_layer=0, max_new_tokens=5)
    batched, model = agent.speak(CONTEXTS), AutoModelForCausalLM.from_pretrained(any_model)
    taps = type(agent.subject.backbone.taps)(model)
    for context, said in zip(CONTEXTS, batched, strict=True):
        [[query]] = agent.encode([context.with_questions([context.instruct()])])
        ids, dialogue, new = torch.tensor(query.exchange.prompt), query.exchange.context, []
        with torch.no_grad(), taps.read([2]) as states:
            model(ids[None])
        ids[dialogue] = agent.packer.placeholder_id
        while len(new) < 5 and not agent.chat.stop_ids & set(new):
            with torch.no_grad(), taps.replace(0, torch.arange(len(ids))[dialogue], states[2][0, dialogue]):
                new.append(int(model(torch.tensor([ids.tolist() + new]), use_cache=False).logits[0, -1].argmax()))
        assert said.text == agent.chat.read_reply(new)[0]
    assert agent.speak(CONTEXTS[:1])[0].log_prob == pytest.approx(batched[0].log_prob, abs=1e-3)


@torch.no_grad()
def test_zero_shot_is_the_plain_model_on_the_text(tiny):
    agent, context = Agent(tiny(), "zero_shot"), CONTEXTS[0]
    user = {"role": "user", "content": context.with_questions([]).dialogue + context.instruct().text}
    ids = agent.chat.tokenizer.apply_chat_template(
        [user, {"role": "assistant", "content": context.utterance}], return_tensors="pt"
    ).input_ids[0, :-1]
    [said] = agent.speak([context])
    log_probs = (
        AutoModelForCausalLM.from_pretrained(tiny())(ids[None])
        .logits[0, :-1]
        .log_softmax(1)[range(len(ids) - 1), ids[1:]]
    )
    assert said.log_prob == pytest.approx(log_probs[-said.tokens :].sum().item(), abs=1e-3)


@pytest.mark.parametrize(
    ("method", "encoder", "decoder"),
    [
        ("costom", {0, 1}, set()),
        ("latentqa", set(), {0, 1, 2, 3}),
        ("full_lora", {0, 1}, {0, 1, 2, 3}),
        ("minddial_tuned", set(), {0, 1, 2, 3}),
    ],
)
def test_each_method_trains_its_own_weights_and_its_export_has_them(tiny, tmp_path, method, encoder, decoder):
    flags = [
        "--model.name",
        tiny(),
        f"--model.method={method}",
        *([] if method == "minddial_tuned" else ["--model.read_layer=1"]),
        "--model.gradient_checkpointing=true",
    ]
    fitted = run("costom", "fit", tmp_path / "fit", *flags, *SMALL, *UNWATCHED, "--trainer.limit_test_batches=0")
    moved = [
        {
            int(re.search(r"layers\.(\d+)", name)[1])
            for name, weight in load_file(path).items()
            if "lora_B" in name and weight.any()
        }
        for path in sorted((tmp_path / "fit/export").rglob("*.safetensors"))
    ]
    assert moved == [blocks for blocks in (encoder, decoder) if blocks]
    agent = Agent(str(tmp_path / "fit/export"))
    with agent.running() as bridge:
        rows = agent.packer.answers(agent.encode(SCENES[:1]))
        torch.testing.assert_close(bridge.log_probs(rows), fitted.model.eval().bridge.log_probs(rows))
        for side, blocks in ((bridge.encoder, encoder), (bridge.decoder, decoder)):
            with bridge.backbone.adapter(on=False):
                plain = bridge.backbone.states(rows.rows.encoder, 3)
            with side():
                assert torch.equal(bridge.backbone.states(rows.rows.encoder, 3), plain) != bool(blocks)
    assert agent.questions["desire"] == "What does <partner> want?"


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "bloom"])
def test_a_sweep_equals_one_bridge_for_each_route(tiny, architecture):
    routes = [(0, 0), (3, 0), (2, 2)]
    opened = [replace(each, questions=(replace(each.questions[0], choices=()),)) for each in SCENES[:1]]
    found = trace_routes(Agent(tiny(architecture)), SCENES + opened, routes)
    for read, write in routes:
        expected = Agent(tiny(architecture), read_layer=read, write_layer=write).answer(SCENES + opened)
        assert [each.answer for each in found[read, write]] == [each.answer for each in expected]
        assert found[read, write][0].log_probs == pytest.approx(expected[0].log_probs, abs=1e-3)
    assert len({own[0].log_probs for own in found.values()}) == 3


@pytest.mark.parametrize("steps", [0, 2])
def test_fit_takes_the_layer_that_trace_recommends(tiny, tmp_path, stages_in_process, steps):
    flags = ["--layers=[1,3]", f"--tune_steps={steps}", "--written=1", "--count=2"]
    call("trace", tmp_path / "trace", "--model.name", tiny(), *flags)
    found = results(tmp_path / "trace")
    assert found["trace/best_layer"] == max((1, 3), key=lambda n: found[f"trace/layer_{n}/accuracy"])
    assert (found["trace/layer_1/unparsed"], len(stages_in_process)) == (1, 3 if steps else 0)
    flags = ["--config", tmp_path / "trace/best.yaml", "--trainer.limit_test_batches=0", *UNWATCHED]
    fitted = run("costom", "fit", tmp_path / "fit", *flags)
    assert (fitted.model.read_layer, fitted.model.source.name) == (found["trace/best_layer"], tiny())
    assert len(fitted.datamodule.holdout.splits["train"]) == 3


def test_a_study_takes_a_presets_model_and_data_and_trains_with_the_rest(tiny, tmp_path):
    given = CoSToMRecipe.parse_call("study", ["--preset=llama3_8b", "--fit.model.lr=0.5"])
    assert (given["model"].read_layer, given["data"].source) == (2, "negotiation_tom")
    assert (given["fit"]["model.tuning"], given["fit"]["model.lr"]) == ("qlora", 0.5)
    with pytest.raises(InputError, match=r"Pass --data\.seed"):
        call("study", tmp_path, "--model.name", tiny(), "--count=4", "--fit.data.seed=1")


def test_contexts_are_drawn_1_2_1_and_hold_nothing_of_their_utterance():
    scenes = generate_scenes("test", 12, 0)
    contexts, whole = (
        draw_contexts(scenes, 12, 0),
        {twins[0].conversation: twins[1] for twins in by_conversation(scenes)},
    )
    assert Counter(each.stage for each in contexts) == {"early": 3, "middle": 6, "late": 3}
    assert len({each.conversation for each in contexts}) == 12
    for each in contexts:
        turns = whole[each.conversation].turns
        assert set(each.turns) <= set(turns[: turns.index(f"{each.speaker}: {each.utterance}")])
        assert not each.utterance.startswith("(")


def test_a_speaker_is_not_shown_what_they_did_not_hear():
    turns = ("Ana: Hi.", "Bo: (leaves)", "Ana: It is at the lake.", "Bo: I'm back.", "Ana: Good.")
    *_, bos, anas = contexts_in([Scene("1", turns, (), "here", unheard=(2,))])
    assert (bos.turns, anas.turns) == (turns[:2], turns[:4])


@pytest.mark.parametrize(
    "typed",
    [
        "Dr. Li: I need rope. Now! | Ana María: Why? It's 5:30.",
        "Dr. Li: I need rope. Now!\\nAna María: Why? It's 5:30.",
        "Dr. Li: I need rope. Now!\r\n\r\nAna María: Why? It's 5:30.\n",
        "Dr. Li: I need rope. Now! Ana María: Why? It's 5:30.",
    ],
)
def test_a_typed_dialogue_gives_its_turns_and_its_speakers(typed):
    context = Context.after(parse_dialogue(typed))
    assert context.turns == ("Dr. Li: I need rope. Now!", "Ana María: Why? It's 5:30.")
    assert (context.speaker, context.partner) == ("Dr. Li", "Ana María")


@pytest.mark.parametrize("name", ["Émile", "王芳", "Jean-Luc", "O'Brien", "Dr. Lee", "Speaker 2", "Mary Jane Watson"])
def test_any_name_begins_a_turn_in_a_row(name):
    turns = ("Zoë: I need rope. Here is why: it broke. Come at 10:30.", f"{name}:Salt?", "Zoë: No.")
    assert parse_dialogue(" ".join(turns)) == turns


def test_a_dialogue_in_lines_is_split_nowhere_else():
    assert parse_dialogue("Ana: Ok. Plan B: the lake.\nBo: Fine.") == ("Ana: Ok. Plan B: the lake.", "Bo: Fine.")
    assert parse_dialogue("ana: rope? bo: no.") == ("ana: rope?", "bo: no.")


def test_a_context_forgives_a_string_and_a_names_case_but_not_an_unknown_task():
    assert Context.after("Ana: Rope? Bo: No.", "ana") == Context(("Ana: Rope?", "Bo: No."), "Ana")
    with pytest.raises(InputError, match="negotiate or persuade"):
        Context.after(["Ana: Rope?"], task="persuasion")


def test_an_aside_is_not_heard_by_someone_whose_name_begins_the_speakers():
    turns = ("Bo: Hi.", "Bob: (aside) It is a trick.", "Bo: Good.")
    assert contexts_in([Scene("1", turns, (), "here", unheard=(1,))])[-1].turns == turns[:1]


def test_two_beliefs_count_only_if_both_agents_are_told_apart():
    def answered(name, false_belief, listeners_answer, speakers_answer):
        listener = Question("Bo?", "old", kind="belief", agent="listener", false_belief=false_belief)
        speaker = Question("Ana?", "new", kind="belief", agent="speaker")
        scene = Scene(name, ("Ana: Hi.",), (listener, speaker), "here")
        return [Answered(scene, listener, listeners_answer), Answered(scene, speaker, speakers_answer)]

    answers = answered("1", True, "old", "new") + answered("2", True, "old", "old") + answered("3", False, "old", "new")
    found = score_answers(answers, []).results("test")
    assert (found["test/two_beliefs/n"], found["test/two_beliefs/accuracy"]) == (2, 0.5)


def test_an_export_is_traced_on_its_own_route(tiny, tmp_path):
    flags = ["--model.read_layer=2", "--model.write_layer=1", "--trainer.max_steps=1", "--data.builtin_sizes=[3,0,0]"]
    run("costom", "fit", tmp_path, "--model.name", tiny(), *flags, *UNWATCHED)
    agent = Agent(str(tmp_path / "export"))
    scenes = TracingScenes.draw(ToMDataModule(agent.chat, builtin_sizes=(8, 8, 0)), 8, 0)
    found = sweep_read_layers(agent, scenes, [2])
    direct = score_answers(agent.answer(scenes.val), scenes.train).results("trace/layer_2")
    assert found["trace/write_layer"] == 1
    assert {key: found[key] for key in direct} == pytest.approx(direct)


def test_narration_between_bars_is_a_turn_with_no_speaker():
    turns = parse_dialogue("Ana: Come at 9:15. | Bo leaves at 10:30. | Agent 2: 5 is better.")
    assert turns == ("Ana: Come at 9:15.", "Bo leaves at 10:30.", "Agent 2: 5 is better.")
    assert speakers_in(turns) == ["Ana", "Agent 2"]


def test_trace_says_when_it_has_found_nothing_and_whether_its_control_has(tiny, tmp_path, capsys):
    call("trace", tmp_path, "--model.name", tiny(), "--layers=[1]", "--written=0")
    found, printed = results(tmp_path), capsys.readouterr().out
    assert (found["trace/found"], found["trace/planted_found"], found["trace/layer_1/planted/n"]) == (0, 0, 4)
    assert "Found nothing" in printed and "Nor is a planted answer" in printed and "fit --config" not in printed


def test_trace_finds_a_planted_answer_where_that_alone_can_be_read(tiny, monkeypatch):
    def copy_the_last_turn(agent, scenes, routes):
        asked = [(scene, question) for scene in scenes for question in scene.questions]
        answers = [Answered(scene, question, scene.turns[-1]) for scene, question in asked]
        return dict.fromkeys(routes, answers)

    monkeypatch.setattr("modules.costom.tracing.trace_routes", copy_the_last_turn)
    agent = Agent(tiny())
    found = sweep_read_layers(agent, TracingScenes.draw(ToMDataModule(agent.chat, builtin_sizes=(8, 8, 8)), 8, 0), [1])
    assert (found["trace/found"], found["trace/planted_found"], found["trace/layer_1/planted/accuracy"]) == (0, 1, 1)


def test_a_desire_in_free_words_is_not_taken_for_priorities():
    answers = ("Bob wants to go home", "Alice needs water food firewood", "Kim wants rope.")
    scene = replace(SCENES[0], questions=tuple(Question("?", each, kind="desire") for each in answers))
    assert draw_contexts([scene], 1, 0)[0].priorities == {"Alice": ["water", "food", "firewood"], "Kim": ["rope"]}


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ("I'd like 2 waters, and you can have the wood.", True),
        ("You take the water and I will take the food", False),
        ("Give me firewood!", False),
        ("I need water and you need firewood", True),
        ("I need water, in exchange for firewood", True),
        ("Do you have water?", None),
        ("I do not need firewood.", None),
        ("Water is wet. I need a rest.", None),
    ],
)
def test_an_offer_fits_if_each_item_goes_to_who_wants_it_more(text, fits):
    priorities = {"Bob": ["water", "food", "firewood"], "Alice": ["firewood", "food", "water"]}
    assert offer_fits(Context(("Alice: Hi.",), "Bob", priorities=priorities), text) is fits


def test_a_verdict_is_one_whole_number_up_to_ten():
    assert list(map(read_score, ["7", "**10**. Good", "Score: 3/10", "0."])) == [0.7, 1, 0.3, 0]
    for verdict in ("11", "7.5", "3/5", "6-7", "Good, 8", "-1", "3 out of 5", "5\u20137", "1. It is fine, so 8."):
        with pytest.raises(Unusable):
            read_score(verdict)


def test_no_cell_of_the_sheet_is_a_formula():
    [_, row] = csv.reader(write_sheet([("A: hi\n", "B", " =1+1")], ["tom"]).splitlines(keepends=True))
    assert row[1:] == ["A: hi\n", "B", "' =1+1", ""]


def test_a_study_is_judged_and_rated_blind(tiny, tmp_path, stages_in_process):
    def respond(request):
        text = request["messages"][0]["content"]
        assert not any(method in text for method in get_args(Method))
        return completion(
            "Hm." if "their goal" in text else str(len(text.split("says next:\n\n")[1].split("\n\nDoes")[0]) % 10)
        )

    call(
        "study",
        tmp_path,
        "--model.name",
        tiny(),
        "--count=4",
        "--data.max_new_tokens=4",
        "--fit.trainer.max_steps=2",
    )
    assert "costom/tom" not in results(tmp_path) and len(stages_in_process) == 10
    with (tmp_path / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [row | {"tom": "2,5"} for row in csv.DictReader(file)]
    with (tmp_path / "filled.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0].keys(), *(row.values() for row in rows)])
    with mock_server(respond) as (url, _):
        call("study", tmp_path, f"--judge.url={url}", "--judge.name=m", "--ratings_path", tmp_path / "filled.csv")
    found = results(tmp_path)
    lengths = {
        method: [len(each["prediction"]) % 10 / 10 for each in predictions(tmp_path / method / "generate")]
        for method in get_args(Method)
    }
    for method, own in lengths.items():
        assert (found[f"{method}/tom"], found[f"{method}/raters/tom"]) == pytest.approx((sum(own) / 4, 0.25))
        assert found[f"{method}/next_turn/n"] == 8
        assert found[f"{method}/strategy_missing"] == 4 and f"{method}/strategy" not in found
    assert found["latentqa/tom_minus_costom"] == pytest.approx(found["latentqa/tom"] - found["costom/tom"])
    assert len(predictions(tmp_path / "minddial_tuned/generate")[0]["known"]) == 3
    assert len(stages_in_process) == 10


def test_chat_replies_as_python_does_and_shows_its_reading(tiny, monkeypatch, capsys):
    lines = iter(["/mind", "I need rope.", "/mind", "/quit"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    CoSToMRecipe.call(["chat", "--model.name", tiny(), "--data.max_new_tokens=3", "--names=[Ana,Kofi]"])
    reply, *mind = capsys.readouterr().out.rstrip("\n").split("\n")
    said = Agent(tiny(), max_new_tokens=3).reply(["Ana: I need rope."], "Kofi")
    assert reply == f"Kofi: {' '.join(said.split())} […]"
    assert [line.split(":")[0].strip() for line in mind] == ["desire", "belief", "intention"]


def test_an_untrained_method_is_not_fitted(tiny, tmp_path):
    with pytest.raises(InputError, match="nothing to train"):
        run("costom", "fit", tmp_path, "--model.name", tiny(), "--model.method=zero_shot", *SMALL)
