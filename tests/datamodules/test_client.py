import threading
import time

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules import InputError
from datamodules.client import Client, Unusable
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


def test_empty_cut_off_and_malformed_replies_are_counted_drawn_again_and_cached():
    with in_turn(completion(None), completion("12", "length"), completion("x"), completion("5")) as (url, requests):
        with pytest.raises(Unusable, match="malformed"):
            Client(url, "m").ask("?", digits)
        assert (client := Client(url, "m", attempts=4)).ask("?", digits) == 5
    assert [each["seed"] for each in requests] == [0, 1, 2, 3]
    assert client.tally == {"cached": 3, "requests": 1} | {
        f"unusable/{x}": 1 for x in ("empty", "cut_off", "malformed")
    }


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
        assert client._reply("Bob", 0)[0].strip() == expected.strip()
