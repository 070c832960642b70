"""Other files join training at the shares asked for, and change nothing of what is held out but for leaks."""

from collections import Counter

import pytest

from datamodules import InputError
from datamodules.dpo import DPODataModule
from datamodules.holdout import TrainingHistory
from datamodules.ppo import PromptDataModule
from datamodules.sft import SFTDataModule


def rows(name, numbers, reply="salt"):
    return [{"instruction": f"{name} {n}", "chosen": reply, "rejected": "rope"} for n in numbers]


@pytest.fixture
def mix(chat, write_rows):
    def mix(others, weights, kind=SFTDataModule, **flags):
        paths = [str(write_rows(other, f"{number}.jsonl")) for number, other in enumerate(others)]
        data = kind(chat, path=str(write_rows(rows("main", range(100)))), mix_paths=paths, mix_weights=weights, **flags)
        data.setup("fit")
        return data

    return mix


def requests(data, split="train"):
    return Counter(getattr(example, "chosen", example).texts[0] for example in data.kept_examples[split])


def of_file(counts, name):
    return {request: count for request, count in counts.items() if request.startswith(name)}


@pytest.mark.parametrize("kind", [SFTDataModule, DPODataModule, PromptDataModule])
def test_each_file_has_its_share_and_no_row_repeats_before_all_have_come(mix, kind):
    data = mix([rows("large", range(200)), rows("small", range(8))], [0.25, 0.15], kind)
    trained = requests(data)
    assert Counter(of_file(trained, "main").values()) == {1: 90}  # 0.6 of 150
    assert Counter(of_file(trained, "large").values()) == {1: 38}
    assert Counter(of_file(trained, "small").values()) == {3: 6, 2: 2}
    assert (data.mixed_row_counts(), len(data.encoded["train"])) == ([38, 22], 150)


def test_the_held_out_rows_are_those_without_a_mixture_and_a_larger_share_holds_a_smaller(mix):
    plain, less, more = (mix([rows("old", range(200))], [weight]) for weight in (0, 0.1, 0.3))
    assert requests(plain, "val") == requests(less, "val") == requests(more, "val")
    assert requests(plain) < requests(less) < requests(more)
    assert of_file(requests(mix([rows("old", range(200))], [0.1], seed=1)), "old") != of_file(requests(less), "old")


def test_a_mixed_row_is_not_drawn_if_it_is_held_out_and_is_not_scored_later_if_it_is_drawn(mix, chat, write_rows):
    held_out = requests(mix([], []), "val")
    data = mix([[{"question": next(iter(held_out)), "answer": "Another."}, *rows("old", range(5))]], [0.2])
    assert (requests(data, "val"), data.seen_counts()["val"], data.splits.mixed[0].held_out) == (held_out, 0, 1)
    assert held_out.keys().isdisjoint(requests(data))
    later = SFTDataModule(chat, test_path=str(write_rows(rows("old", range(8)), "later.jsonl")))
    later.history = TrainingHistory(latest=data.training_fingerprints())
    assert [example.texts[0] for example in later.examples["test"]] == ["old 5", "old 6", "old 7"]


def chat_row(*texts, **columns):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": messages} | columns


RELATIVES = {  # a row of the main file, and its relative in the other, by their number
    "a copy": lambda n: (chat_row(f"ask {n}", "salt"),) * 2,
    "a group": lambda n: (chat_row(f"ask {n}", "salt", group=n), chat_row(f"tell {n}", "rope", group=n)),
    "a branch": lambda n: [chat_row(f"ask {n}", "so", "and", "so", last, "salt") for last in ("why", "how")],
    "a document": lambda n: [chat_row(task, "salt", system=f"page {n}") for task in ("Shorten.", "Translate.")],
    "its middle": lambda n: (chat_row(f"ask {n}", "salt"), chat_row(f"hi {n}", "so", f"ask {n}", "salt", "and", "no")),
}


@pytest.mark.parametrize(
    ("relation", "flags"),
    [*((name, {}) for name in RELATIVES), ("a copy", {"score_trained": True}), ("a copy", {"split_version": 1})],
)
def test_exactly_the_relatives_of_held_out_rows_are_not_mixed_in(chat, write_rows, relation, flags):
    main, other = zip(*map(RELATIVES[relation], range(50)), strict=True)
    mixture = {"mix_paths": [str(write_rows(other, "other.jsonl"))], "mix_weights": [0.9]}
    data = SFTDataModule(chat, path=str(write_rows(main)), **mixture, **flags)
    held_out, mixed = (
        {int(example.place.rpartition(" ")[2]) for example in examples}
        for examples in (data.examples["val"], data.splits.mixed[0].examples)
    )
    assert held_out and mixed == set(range(1, 51)) - held_out


def test_the_columns_setting_applies_to_a_mixed_file_whole_or_not_at_all(chat, write_rows):
    def mixed_texts(row, columns):
        main = write_rows([{"text": "News.", "summary": "Short."}])
        flags = {"mix_paths": [str(write_rows([row], "other.jsonl"))], "mix_weights": [0.5], "val_fraction": 0}
        return SFTDataModule(chat, path=str(main), columns=columns, **flags).examples["train"][-1].texts

    alpaca = {"instruction": "Add.", "output": "20", "text": "### Add. ### 20"}
    columns = {"instruction": "text", "output": "summary"}
    assert mixed_texts(alpaca, columns) == ["Add.", "20"]
    assert mixed_texts({"text": "Running."}, columns) == ["", "Running."]
    assert mixed_texts({"text": "More.", "summary": "Less."}, columns) == ["More.", "Less."]
    with pytest.raises(InputError, match="has a column instruction, and also"):
        mixed_texts(alpaca, {"instruction": "text"})


def test_rows_that_are_dropped_are_not_counted_as_mixed_in(mix):
    other = [*rows("old", range(5)), *rows("long", range(5), "rope " * 99)]
    assert mix([other], [0.1], max_length=50, too_long="drop").mixed_row_counts() == [5]


@pytest.mark.parametrize(
    ("weights", "cause"),
    [(None, "has 1 and .* 0"), ([0.7 + 0.2 + 0.1], "at most"), ([-0.1], "at least 0"), ([float("nan")], "at least 0")],
)
def test_weights_that_are_no_shares_are_refused(mix, weights, cause):
    with pytest.raises(InputError, match=cause):
        mix([rows("old", range(3))], weights)
