"""Real models' chat templates, as TRL ships them, on a tokenizer with one token for each byte."""

import json
import re
from datetime import datetime
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import pytest
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from datamodules import InputError
from datamodules.batching import ChatFormat
from datamodules.text.encoding import Encoder, count_thoughts
from datamodules.text.example import Conversation
from datamodules.text.formats import read_example

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Its height.", "parameters": PARAMETERS}}]


def source(name):
    return (TEMPLATES / f"{name}.jinja").read_text("utf-8")


def tokenizer_with(name):
    """Like Qwen's, it has one token for two line breaks."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source(name), name_or_path=name
    )
    controls = re.findall(r"<[|\uff5c][\w▁]+[|\uff5c]?>|<\w+\|>|<\w+_of_turn>", source(name))
    tokenizer.add_tokens(sorted(set(controls)), special_tokens=True)
    return tokenizer


@cache
def encoder_for(name):
    return Encoder(ChatFormat(tokenizer_with(name)))


def user(text):
    return {"role": "user", "content": text}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(*arguments, text=""):
    functions = [{"name": "tide", "arguments": each} for each in arguments or [{"port": "Brest"}]]
    return reply(text, tool_calls=[{"id": "c1", "type": "function", "function": each} for each in functions])


RESULT = {"role": "tool", "name": "tide", "tool_call_id": "c1", "content": "4.2 metres"}


def conversation(*messages, tools=None):
    replies = tuple(n for n, message in enumerate(messages) if message["role"] == "assistant")
    return Conversation("row 7", list(messages), replies, tools)


def encode(name, *messages, tools=None):
    return next(encoder_for(name).encode([conversation(*messages, tools=tools)]))


def trained(name, *messages):
    return re.findall("⟦(.*?)⟧", encoder_for(name).show(encode(name, *messages)), re.DOTALL)


def prompt(encoder, *messages):
    return encoder.chat.decode(next(encoder.encode_prompts([conversation(*messages)])))


QWEN_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>\n'
GEMMA_CALL = '<|tool_call>call:tide{port:<|"|>Brest<|"|>}<tool_call|><|tool_response>'
CALL_AND_ANSWER = {
    "qwen2_5": [QWEN_CALL, "High.<|im_end|>\n"],
    "qwen3": [QWEN_CALL, "<think>\n\n</think>\n\nHigh.<|im_end|>\n"],
    "llama3_1": ['{"name": "tide", "parameters": {"port": "Brest"}}<|eot_id|>', "High.<|eot_id|>"],
    "gptoss": [
        ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Brest"}<|call|>',
        "<|channel|>final<|message|>High.<|return|>",
    ],
    "glm4moe": [
        "\n<think></think>\n<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n</tool_call>"
        "<|observation|>",
        "\n<think></think>\nHigh.</s>",
    ],
    "gemma4": [GEMMA_CALL, "High.<turn|>\n"],
}


@pytest.mark.parametrize("name", CALL_AND_ANSWER)
def test_a_call_is_trained_with_the_token_that_stops_generation_and_its_result_is_not(name):
    messages = [user("Tide?"), call(), RESULT, reply("High.")]
    assert trained(name, *messages) == CALL_AND_ANSWER[name]
    chat = encoder_for(name).chat
    own = chat.tokenizer.apply_chat_template(messages, tokenize=False)
    assert chat.decode(encode(name, *messages).ids).removesuffix("</s>") == own
    assert chat.tokenizer.encode(CALL_AND_ANSWER[name][0].rstrip())[-1] in chat.stop_ids


@pytest.mark.parametrize("name", [*CALL_AND_ANSWER, "qwen3_5_think", "glm4_7", "gemma4_v10", "deepseekv3"])
def test_every_call_of_a_long_conversation_is_trained_and_no_result_or_request(name):
    first = [user("Tide at Brest?"), call({"port": "Brest"}), RESULT, reply("4.2 metres, high.")]
    second = [user("Brest"), call({"port": "Roscoff"}), RESULT, reply("The same.")]
    spans = trained(name, *first, *second)
    for span, expected in zip(spans, ["Brest", "4.2 metres, high.", "Roscoff", "The same."], strict=True):
        assert re.findall("Brest|Roscoff|4.2 metres(?:, high.)?|The same.", span) == [expected]
        assert not re.match("/?(think|tool_call|ool_call)>", span)  # no tag is trained from its middle


def test_a_last_call_ends_in_the_token_that_asks_for_its_result():
    assert trained("glm4moe", user("Tide?"), call()) == CALL_AND_ANSWER["glm4moe"][:1]


@pytest.mark.parametrize(("name", "between"), [("gemma4", "<turn|>\n"), ("gemma4_v10", "")])
def test_text_beside_a_call_is_trained_where_the_template_puts_it(name, between):
    spans = trained(name, user("Tide?"), call(text="One moment."), RESULT, reply("High."))
    assert spans == [GEMMA_CALL, f"One moment.{between}High.<turn|>\n"]


def test_an_answer_that_also_occurs_in_its_thought_is_trained_to_its_end():
    spans = trained("glm4moe", user("2 + 2?"), reply("4", reasoning_content="4, surely"))
    assert spans == ["\n<think>4, surely</think>\n4</s>"]


def test_an_empty_reply_does_not_take_in_the_next_request():
    assert trained("qwen3_5_think", user("a"), reply(""), user("b"), reply("c"))[0] == "<|im_end|>\n"


@pytest.mark.parametrize("name", [*CALL_AND_ANSWER, "qwen3_5_think", "deepseekv3"])
def test_arguments_as_json_text_give_the_tokens_of_an_object(name):
    arguments = {"port": "Brést <|im_end|>", "days": [1, 2], "datum": None}
    as_object = encode(name, user("Tide?"), call(arguments), RESULT, reply("High."))
    flat = reply("", tool_calls=[{"id": "c1", "name": "tide", "arguments": arguments}])
    for other in (call(json.dumps(arguments, separators=(",", ":"))), flat):
        encoded = encode(name, user("Tide?"), other, RESULT, reply("High."))
        assert (encoded.ids.tolist(), encoded.trained.tolist()) == (as_object.ids.tolist(), as_object.trained.tolist())


@pytest.mark.parametrize("arguments", ["{port: Brest}", "[1]", '{"height": NaN}', r'{"port": "\ud800"}'])
def test_arguments_that_are_no_json_object_are_refused(arguments):
    with pytest.raises(InputError, match="row 7: message 2: the arguments of tide must be a JSON object"):
        encode("qwen2_5", user("Tide?"), call(arguments))


@pytest.mark.parametrize(
    ("name", "messages", "tools", "lost"),
    [
        ("smollm2", [user("Use tide for Brest."), call()], None, "`tool_calls` of message 2"),
        ("llama3", [user("Use tide."), reply("tide")], TOOLS, "the row's `tools`"),
        ("qwen2_5", [user("Think."), reply("Done.", reasoning_content="Think.")], None, "`reasoning_content` of"),
        ("gemma4", [user("Think."), reply("Done.", reasoning_content="Think.")], None, "`reasoning_content` of"),
        ("gptoss", [user("Tide?"), call({"port": "Brest"}, {"port": "Brest"})], None, "`tool_calls` of message 2"),
        ("llama3_1", [user("Wait."), call(text="Wait.")], None, "`content` of message 2"),
        ("phi3", [user("4.2 metres?"), RESULT, reply("Yes.")], None, "`content` of message 2"),
        ("deepseek_r1_distill", [user("Hm."), reply("<think>Hm.</think>Yes.")], None, "the thought before </think>"),
    ],
)
def test_what_a_template_leaves_out_is_refused_though_its_words_occur_elsewhere(name, messages, tools, lost):
    with pytest.raises(InputError, match=f"row 7: the chat template of {name} leaves out {lost}"):
        encode(name, *messages, tools=tools)


def test_a_prompt_is_refused_too_if_its_tools_are_left_out():
    asked = conversation(user("Use tide."), tools=TOOLS)
    assert "Its height." in encoder_for("qwen2_5").chat.decode(next(encoder_for("qwen2_5").encode_prompts([asked])))
    with pytest.raises(InputError, match="smollm2 leaves out the row's `tools`"):
        next(encoder_for("smollm2").encode_prompts([asked]))


def test_a_sampled_reply_can_be_scored_whatever_it_holds():
    encoder = Encoder(encoder_for("deepseek_r1_distill").chat, sampled_replies=True)
    with pytest.warns(UserWarning, match="thoughts of past turns"):
        [encoded] = encoder.encode([conversation(user("a"), reply("Hm.</think>Yes."))])
    assert "⟦Yes.<" in encoder.show(encoded)


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
def test_a_thought_is_trained_under_either_name(name, key):
    assert "Pondering" in trained(name, user("a"), reply("b", **{key: "Pondering"}))[0]


def test_a_past_thought_that_the_template_forgets_is_reported():
    turns = [user("a"), reply("b", reasoning_content="First"), user("c"), reply("d", reasoning_content="Second")]
    with pytest.warns(UserWarning, match="thoughts of past turns are left out by the chat template of qwen3"):
        assert trained("qwen3", *turns) == ["b<|im_end|>\n", "<think>\nSecond\n</think>\n\nd<|im_end|>\n"]


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "Date: 26 Jul 2024\n"), ("gptoss", "date: 2024-07-26\n")])
def test_the_date_is_the_same_on_any_day_and_in_the_export(name, date, monkeypatch, tmp_path):
    def set_clock(*day):
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: datetime(*day)))

    set_clock(2024, 7, 26)
    expected = tokenizer_with(name).apply_chat_template([user("a")], add_generation_prompt=True, tokenize=False)
    assert date in expected
    set_clock(2031, 1, 2)
    encoder = Encoder(ChatFormat(tokenizer_with(name)))
    assert prompt(encoder, user("a")) == expected
    assert encoder.chat.decode(encoder.chat.encode([("a", "", "b")])[0].ids).startswith(expected)
    encoder.chat.template.save(tmp_path)
    exported = AutoTokenizer.from_pretrained(tmp_path)
    assert exported.apply_chat_template([user("a")], add_generation_prompt=True, tokenize=False) == expected


THINKERS = ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "glm4moe", "glm4_7", "nemotron_3_nano", "gptoss"]


@pytest.mark.parametrize(
    ("name", "fields"),
    [(name, {}) for name in [*THINKERS, "deepseek_r1_distill", "gemma4_v10", "olmo3_think", "llama3_2"]]
    + [(name, {"reasoning_content": "Hm."}) for name in THINKERS],
)
def test_generation_begins_with_the_tokens_that_training_saw(name, fields):
    row = conversation(user("a"), reply("b", **fields))
    [asked], [whole] = encoder_for(name).encode_prompts([row]), encoder_for(name).encode([row])
    assert whole.ids[: len(asked)].tolist() == asked
    assert whole.trained[0] <= len(asked)  # the model has learned all that it must write


def test_a_prefilled_reply_begins_as_a_trained_one_does():
    encoder = encoder_for("qwen3_5_think")
    for opening, expected in [("I will", "<think>\n\n</think>\n\nI will"), ("<think>\nSo", "<think>\nSo")]:
        ids, _ = encoder.encode_opening(conversation(user("a")), opening)
        assert encoder.chat.decode(ids).endswith(f"assistant\n{expected}")


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink"])
@pytest.mark.parametrize(("thought", "ending"), [("", "<think>\n\n</think>\n\n"), ("Hm.", "<think>\n")])
def test_an_export_thinks_if_its_training_rows_did_here_and_in_plain_transformers(name, thought, ending, tmp_path):
    encoder = Encoder(ChatFormat(tokenizer_with(name)))
    encoder.expect_replies_like(count_thoughts([conversation(user("a"), reply("b", reasoning_content=thought))]))
    encoder.chat.template.save(tmp_path)
    exported = AutoTokenizer.from_pretrained(tmp_path)
    expected = f"<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n{ending}"
    assert exported.apply_chat_template([user("c")], add_generation_prompt=True, tokenize=False) == expected
    again = Encoder(ChatFormat(exported))
    assert prompt(again, user("c")) == expected
    assert exported.chat_template == source(name)


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_a_reply_is_read_without_what_the_template_writes_before_it(name):
    encoded, chat = encode(name, user("a"), reply("High.")), encoder_for(name).chat
    ids = encoded.ids[encoded.trained].tolist()
    assert chat.read_reply(ids[: ids.index(chat.end_id) + 1]) == ("High.", True)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "function_call": {"name": "tide", "arguments": '{"port": "Brest"}'}},
        call('{"port": "Brest"}'),
    ],
)
def test_openais_two_forms_of_a_call_are_trained_or_refused_alike(message):
    example = read_example("row 7", {"messages": [user("Use tide."), message]})
    assert f"⟦{QWEN_CALL}⟧" in encoder_for("qwen2_5").show(next(encoder_for("qwen2_5").encode([example])))
    with pytest.raises(InputError, match="template of smollm2 leaves out `tool_calls`"):
        next(encoder_for("smollm2").encode([example]))


def test_an_export_thinks_where_the_switch_gives_only_the_start_of_a_thought(tmp_path):
    encoder = Encoder(ChatFormat(tokenizer_with("laguna")))
    encoder.expect_replies_like(count_thoughts([conversation(user("a"), reply("b", reasoning_content="Hm."))]))
    encoder.chat.template.save(tmp_path)
    exported = AutoTokenizer.from_pretrained(tmp_path)
    assert exported.apply_chat_template([user("c")], add_generation_prompt=True, tokenize=False).endswith("\n<think>")


def long_conversation(rounds, with_calls):
    messages = []
    for number in range(rounds):
        steps = [call({"port": f"Brest {number}"}), RESULT] if with_calls and number % 3 else []
        thought = {"reasoning_content": "Hm."} if with_calls and number % 5 == 0 else {}
        messages += [
            user(f"Tide {number % 7}?"),
            *steps,
            reply("" if number == 9 else f"High {number % 4}.", **thought),
        ]
    return messages


LONG = [*((name, True) for name in ("qwen3", "gptoss", "glm4moe")), ("gemma", False), ("llama3_1", False)]


@pytest.mark.filterwarnings("ignore:The thoughts of past turns")
@pytest.mark.parametrize(("name", "with_calls"), LONG)
def test_a_long_conversation_has_the_same_trained_tokens_for_linear_work(name, with_calls, monkeypatch):
    template, rendered = encoder_for(name).chat.template, []
    render = template.render
    monkeypatch.setattr(template, "render", lambda turns, **options: rendered.extend(turns) or render(turns, **options))

    def encode_long(rounds):
        rendered.clear()
        encoded = encode(name, *long_conversation(rounds, with_calls))
        return (encoded.ids.tolist(), encoded.trained.tolist()), len(rendered)

    by_excerpt, work = encode_long(40)
    assert encode_long(160)[1] < 5 * work  # and not 16 times as much
    monkeypatch.setattr("datamodules.text.excerpts.LONG_ROUNDS", 1000)
    assert encode_long(40)[0] == by_excerpt


def test_a_template_that_numbers_its_turns_is_not_misled_by_excerpts():
    tokenizer = tokenizer_with("qwen2_5")
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'user' %}{{ loop.index }}. {% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    encoder, messages = Encoder(ChatFormat(tokenizer)), long_conversation(70, False)
    shown = encoder.show(next(encoder.encode([conversation(*messages)])))
    assert re.findall("⟦(.*?)⟧", shown) == [f"{message['content']}<|im_end|>" for message in messages[1::2]]
