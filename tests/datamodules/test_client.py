import json
import threading
import time
from hashlib import sha256

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules import InputError
from datamodules.client import Client, Unusable, read_score, read_yes
from tests.servers import completion, mock_server, prose, real_server


def in_turn(*replies):
    waiting = iter(replies)
    return mock_server(lambda _: next(waiting))


def digits(text):
    if not text.isdigit():
        raise Unusable("malformed")
    return int(text)


def test_it_outlasts_rate_limits_errors_and_bodies_that_are_no_reply():
    faults = [(429, "{}"), (503, ""), (200, "<html>"), (200, '{"choices": []}'), (200, '{"choices": [{"message": 1}]}')]
    with in_turn(*faults, completion("<think>1</think> 7")) as (url, requests):
        assert Client(url, "m").ask("?", digits) == 7
    assert len(requests) == 6


JUNK = {
    "empty": completion(None),
    "cut_off": completion("12", "length"),
    "filtered": completion("13", "content_filter"),
    "aborted": completion("14", "abort"),
    "malformed": completion("upstream error"),
}


def test_unusable_replies_are_counted_and_drawn_again_and_only_the_usable_one_is_kept(tmp_path):
    with in_turn(*JUNK.values(), completion("5")) as (url, requests):
        first, second = (Client(url, "m", attempts=6, cache_path=str(tmp_path)) for _ in range(2))
        assert (first.ask("?", digits), second.ask("?", digits)) == (5, 5)
    assert [each["seed"] for each in requests] == list(range(6))
    assert first.tally == {"requests": 6} | {f"unusable/{reason}": 1 for reason in JUNK}
    assert (second.tally, len(list(tmp_path.iterdir()))) == ({"cached": 1}, 1)


@pytest.mark.parametrize("reason", JUNK)
def test_an_item_that_got_junk_is_asked_again_by_the_next_run(reason):
    with in_turn(JUNK[reason], completion("5")) as (url, _):
        with pytest.raises(Unusable, match=reason):
            Client(url, "m", attempts=1).ask("?", digits)
        assert Client(url, "m", attempts=1).ask("?", digits) == 5


def test_two_servers_with_one_model_name_keep_their_own_replies():
    with in_turn(completion("1")) as (first, _), in_turn(completion("2")) as (second, _):
        assert [Client(url, "m").ask("?", digits) for url in (first, second, f"{first}/", second)] == [1, 2, 1, 2]


def test_a_version_1_cache_opens_without_its_junk_and_serves_the_first_server_that_asks(tmp_path):
    for seed, (text, cut) in enumerate([("", False), ("6", True), ("Yes, it is.", False)]):
        request = {"model": "m", "messages": [{"role": "user", "content": "?"}], "seed": seed}
        key = json.dumps([1, request | {"temperature": 0.7, "max_tokens": 1024}])
        (tmp_path / f"{sha256(key.encode()).hexdigest()}.json").write_text(json.dumps({"text": text, "cut": cut}))
    with in_turn() as (first, requests), in_turn(completion("No.")) as (second, _):
        verdicts = [Client(url, "m", cache_path=str(tmp_path)).ask("?", read_yes) for url in (first, second, first)]
    assert (verdicts, requests) == ([True, False, True], [])


def error(message, status=400):
    return status, json.dumps({"error": {"message": message}})


@pytest.mark.parametrize("message", ["Too long.", "'max_tokens' is too large for the prompt 'a seed, a temperature'"])
def test_an_item_that_the_server_rejects_is_one_unusable_item_and_changes_no_later_request(message, caplog):
    def respond(request):
        prompt = request["messages"][0]["content"]
        return error(message) if prompt == "0" else completion(prompt)

    with mock_server(respond) as (url, requests):
        for _ in range(2):
            client = Client(url, "m", concurrency=1)
            rejected, *others = client.map(lambda n, client=client: client.ask(str(n), digits), range(3))
            assert (str(rejected), others, client.tally["unusable/http_400"]) == ("http_400", [1, 2], 1)
    answered = [each for each in requests if each["messages"][0]["content"] != "0"]
    assert [(each["seed"], each["temperature"], each["max_tokens"]) for each in answered] == [(0, 0.7, 1024)] * 2
    assert message[:9] in caplog.text


def test_a_server_that_rejects_every_item_stops_the_job():
    with mock_server(lambda _: error("No model named m")) as (url, _):
        client = Client(url, "m")
        with pytest.raises(InputError, match=r"refuses every request.*No model named m"):
            client.map(lambda n: client.ask(str(n), digits), range(3))


def test_a_reasoning_model_is_asked_in_the_form_that_it_takes(caplog):
    def respond(request):
        refused = [field for field in ("max_tokens", "temperature", "stop") if field in request]
        return error(f"Unsupported parameter: '{refused[0]}'.") if refused else completion("7;8")

    with mock_server(respond) as (url, requests):
        client = Client(url, "m", max_tokens=50, stop=[";"])
        assert [client.ask(prompt, digits) for prompt in "abc"] == [7, 7, 7]
        requests.clear()
        assert client.ask("d", digits) == 7
    assert len(requests) == 1
    assert (requests[-1]["max_completion_tokens"], requests[-1]["seed"]) == (50, 0)
    assert caplog.text.count("does not take a temperature") == 1


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("seed", error('Unknown name "seed"')),
        ("seed", error("Invalid request", 422)),
        ("response_format", error("Invalid request")),
        ("response_format", error("response_format is not implemented", 501)),
    ],
)
def test_a_server_without_seeds_or_schemas_still_judges(field, refusal):
    with mock_server(lambda request: refusal if field in request else completion("Yes.")) as (url, requests):
        client = Client(url, "m", retries=0)
        assert client.ask("a", read_yes)
        requests.clear()
        assert client.ask("b", read_yes)
    [request] = requests
    assert {"seed", "response_format"} - request.keys() == {field}


def test_verdicts_are_asked_for_as_structured_output():
    def respond(request):
        [(field, allowed)] = request["response_format"]["json_schema"]["schema"]["properties"].items()
        return completion(json.dumps({field: allowed["enum"][1]}, indent=1))

    with mock_server(respond) as (url, _):
        assert (Client(url, "m").ask("a", read_yes), Client(url, "m").ask("b", read_score)) == (False, 0.1)


def test_a_structured_verdict_that_does_not_fit_max_tokens_is_asked_for_as_text():
    with mock_server(lambda ask: completion("{", "length") if "response_format" in ask else completion("4")) as (
        url,
        _,
    ):
        assert Client(url, "m", max_tokens=2).ask("?", read_score) == 0.4


def test_content_may_be_a_list_of_parts():
    parts = [{"type": "thinking", "thinking": "3"}, {"type": "text", "text": "4"}, {"type": "text", "text": "2"}]
    with in_turn(completion(parts)) as (url, _):
        assert Client(url, "m").ask("?", digits) == 42


def test_a_body_that_drips_meets_the_time_out():
    def drip():
        for _ in range(200):
            time.sleep(0.02)
            yield " "
        yield completion("1")[1]

    with in_turn((200, drip()), (200, drip()), completion("2")) as (url, _):
        with pytest.raises(InputError, match=r"timed out, unfinished after 0\.5 seconds"):
            Client(url, "m", timeout=0.5, retries=0).ask("?", digits)
        assert Client(url, "m", timeout=0.5, retries=1).ask("?", digits) == 2


def test_a_time_out_ends_in_a_message():
    with (
        mock_server(lambda _: time.sleep(1) or completion("1")) as (url, _),
        pytest.raises(InputError, match="timed out"),
    ):
        Client(url, "m", timeout=0.1, retries=0).ask("?", digits)


def test_requests_run_at_once_and_keep_their_order():
    barrier = threading.Barrier(4, timeout=30)
    with mock_server(lambda request: (barrier.wait(), completion(request["messages"][0]["content"]))[1]) as (url, _):
        client = Client(url, "m", concurrency=4, retries=0)
        assert client.map(lambda n: client.ask(str(n), digits), range(8)) == list(range(8))


def test_the_key_is_sent_and_never_shown(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-0123456789")
    with in_turn((401, f'{{"error": "{key} is wrong"}}'), completion(f"so {key}")) as (url, requests):
        with pytest.raises(InputError, match=r"401.*\[key\] is wrong"):
            Client(url, "m").ask("?", str)
        assert Client(url, "m").ask("?", str) == "so [key]"
    assert requests[0]["key"] == f"Bearer {key}"


@pytest.mark.parametrize(
    "url",
    ["http://me:secret@127.0.0.1/v1", "http://127.0.0.1/v1?key=secret", "127.0.0.1:1", "http://127.0.0.1:8a", None],
)
def test_a_url_that_is_none_or_holds_a_key_is_refused(url):
    with pytest.raises(InputError, match=r"--judge\.url|Put any key"):
        Client(url, "m").check("judge")


def test_a_damaged_cache_entry_is_asked_for_again(tmp_path):
    with mock_server(prose) as (url, requests):
        first = Client(url, "m", cache_path=str(tmp_path)).ask("?", str)
        next(tmp_path.iterdir()).write_text('{"te')
        assert (Client(url, "m", cache_path=str(tmp_path)).ask("?", str), len(requests)) == (first, 2)


def test_a_real_server_gives_the_models_own_greedy_reply(tiny):
    tokenizer, model = AutoTokenizer.from_pretrained(tiny()), AutoModelForCausalLM.from_pretrained(tiny())
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Bob"}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, -6:])
    with real_server(tiny()) as url:
        client = Client(url, tiny(), temperature=0, max_tokens=6, attempts=1)
        with pytest.raises(Unusable, match="cut_off"):
            client.ask("Bob", str)
        assert client._server.complete(client._request("Bob", 0)).text.strip() == expected.strip()
        with pytest.raises(Unusable, match="cut_off"):  # and not a refusal of the schema
            client.ask("Bob", read_yes)
