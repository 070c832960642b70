"""Functions as rewards, of glassfit's signature and of TRL's."""

import pytest
from trl.rewards import get_soft_overlong_punishment, think_format_reward

from datamodules import InputError
from datamodules.ppo import PromptDataModule
from modules.rl.opening import open_reward

ANSWERS = ["<think>Hm.</think>4", "5"]
REPLY_IDS = [[7] * 3, [7] * 9]
PLAIN = [{"prompt": "2 + 2?", "solution": "4"}, {"prompt": "2 + 3?", "solution": None}]
CONVERSATIONAL = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in PLAIN]


@pytest.fixture
def prompts(chat, write_rows):
    def read(rows):
        data = PromptDataModule(chat, path=str(write_rows(rows)), val_fraction=0)
        data.setup("fit")
        return data.encoded["train"]

    return read


def score(function, prompts):
    return open_reward(function, None, None, False)(prompts, ANSWERS[: len(prompts)], REPLY_IDS[: len(prompts)])


@pytest.mark.parametrize("rows", [PLAIN, CONVERSATIONAL])
def test_trl_s_own_rewards_work(prompts, rows):
    assert score(think_format_reward, prompts(rows)) == [1, 0]
    assert score("trl.rewards:think_format_reward", prompts(rows)) == [1, 0]
    assert score(get_soft_overlong_punishment(max_completion_len=10, soft_punish_cache=4), prompts(rows)) == [0, -0.75]


@pytest.mark.parametrize(
    ("rows", "prompt", "completion"),
    [
        (PLAIN, "2 + 3?", "5"),
        (CONVERSATIONAL, [{"role": "user", "content": "2 + 3?"}], [{"role": "assistant", "content": "5"}]),
    ],
)
def test_a_function_of_trl_s_signature_gets_the_format_of_the_rows(prompts, rows, prompt, completion):
    given = {}

    def reward(completions, **kwargs):
        given.update(kwargs, completions=completions)
        return [0, 0]

    score(reward, prompts(rows))
    assert (given["prompts"][1], given["completions"][1]) == (prompt, completion)
    assert (given["completion_ids"], given["solution"]) == (REPLY_IDS, ["4", None])


def test_trl_s_signature_may_begin_with_the_prompts(prompts):
    def in_messages(prompts, completions, **kwargs):
        return [len(completion[0]["content"]) for completion in completions]

    def in_text(prompts, completions: list[str], **kwargs):
        return [len(completion) for completion in completions]

    assert score(in_messages, prompts(CONVERSATIONAL)) == score(in_text, prompts(CONVERSATIONAL)) == [19, 1]


def test_a_function_is_found_in_a_module_that_loads_its_names_lazily_as_trl_s_do(prompts, tmp_path, monkeypatch):
    source = """
def __getattr__(name):
    if name != "length":
        raise AttributeError(name)
    return lambda completions: [len(text) for text in completions]
"""
    (tmp_path / "lazy_rewards.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert score("lazy_rewards:length", prompts(PLAIN)) == [19, 1]


def test_a_function_of_our_signature_gets_text_unless_its_annotation_asks_for_messages(prompts):
    def in_text(questions, replies, **columns):
        return [len(question) + len(reply) for question, reply in zip(questions, replies, strict=True)]

    def in_messages(prompts, completions: list[list[dict]]):
        return [len(completion[0]["content"]) for completion in completions]

    assert score(in_text, prompts(CONVERSATIONAL)) == [25, 7]
    assert score(in_messages, prompts(CONVERSATIONAL)) == [19, 1]


def test_a_column_that_is_null_throughout_a_batch_is_still_passed(prompts):
    assert score(lambda prompts, completions, solution: [solution == [None]], prompts(PLAIN)[1:]) == [1]


def test_none_in_place_of_a_reward_is_refused(prompts):
    with pytest.raises(InputError, match=r"must return a number for each reply, .* \[1, None\]"):
        score(lambda completions, **_: [1, None], prompts(PLAIN))
