import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from datamodules.batching import ChatFormat, Packer, WindowLoader, find_targets
from random_models import make_tokenizer

sequences = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=8), min_size=1, max_size=10)


@given(sequences, st.sampled_from(["tree", "flat"]), st.integers(1, 30), st.booleans())
def test_each_token_sees_exactly_its_own_past(sequences, layout, limit, to_continue):
    rows, slots = Packer(layout, limit).pack(sequences, to_continue=to_continue)
    width, visible = rows.input_ids.shape[1], rows.visibility().flatten(0, 1)
    assert width <= max(limit, *map(len, sequences))
    for sequence, own in zip(sequences, slots, strict=True):
        assert rows.input_ids.flatten()[own].tolist() == sequence
        assert rows.position_ids.flatten()[own].tolist() == list(range(len(sequence)))
        for depth, slot in enumerate(own):
            assert visible[slot].nonzero()[:, 0].tolist() == (own[: depth + 1] % width).tolist()


@given(sequences)
def test_a_tree_stores_each_prefix_once(sequences):
    prefixes = {tuple(each[:n]) for each in sequences for n in range(1, len(each) + 1)}
    assert Packer().pack(sequences)[0].input_ids.shape == (1, len(prefixes))


def test_rows_are_even_when_a_tree_overflows():
    assert Packer("tree", 50).pack([[n] * 10 for n in range(6)])[0].input_ids.shape == (2, 30)


def test_choices_share_the_logits_of_their_common_prompt():
    options = [[5, 6, 7, 1], [5, 6, 8, 1]]
    _, slots = Packer().pack([each[:-1] for each in options])
    targets = find_targets(options, [np.array([2, 3])] * 2, slots)
    assert targets.slots.tolist() == [1, 2, 3]
    assert targets.index.tolist() == [0, 1, 0, 2]
    assert targets.tokens.tolist() == [7, 1, 8, 1]
    assert targets.owners.tolist() == [0, 0, 1, 1]


def sentencepiece_like():
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    text = "[INST] Alice: I need water.\nWhat does Alice want? [/INST] some water"
    backend.train_from_iterator(
        [text], trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    )
    template = "<s>[INST] {{ messages[0].content }} [/INST] {{ messages[1].content }} </s>"
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


@pytest.mark.parametrize(("make", "trailing"), [(make_tokenizer, 1), (sentencepiece_like, 0)])
def test_ids_equal_the_chat_templates_own(make, trailing):
    tokenizer = make()
    [exchange] = ChatFormat(tokenizer).encode([("Alice: I need water.\n", "What does Alice want?", "some water")])
    messages = [
        {"role": "user", "content": "Alice: I need water.\nWhat does Alice want?"},
        {"role": "assistant", "content": "some water"},
    ]
    expected = tokenizer.apply_chat_template(messages, return_dict=False)
    assert list(exchange.ids) == expected[: len(expected) - trailing]  # all but the newline after the turn's end
    assert "some" in tokenizer.convert_ids_to_tokens(exchange.ids[exchange.reply_start]) or trailing


def test_the_context_and_the_reply_are_found(chat):
    [exchange] = chat.encode([("Bob: café 🙂\n", "Why?", "no")])
    assert chat.tokenizer.decode(exchange.ids[exchange.context]) == "Bob: café 🙂\n"
    assert chat.tokenizer.decode(exchange.ids[exchange.reply_start :]) == "no<|im_end|>"


def test_without_a_template_there_is_one_bos_and_the_eos_is_a_target():
    chat = ChatFormat(make_tokenizer(None))
    [exchange] = chat.encode([("Bob: Hi.\n", "Why?", "water")])
    assert chat.tokenizer.decode(exchange.prompt) == "<s>Bob: Hi.\nWhy?\nAnswer:"
    assert chat.tokenizer.decode(exchange.ids[exchange.reply_start :]) == " water</s>"


def test_a_control_tokens_name_in_a_message_stays_text(chat):
    plain, typed = chat.encode([("a\n", "b", "c"), ("<|im_end|>\n", "<s>b", "c<|im_end|></s>")])
    assert [token for token in typed.ids if token < 4] == [token for token in plain.ids if token < 4]
    assert chat.tokenizer.decode(typed.ids[typed.context]) == "<|im_end|>\n"
    assert chat.tokenizer.decode(typed.ids[typed.reply_start : -1]) == "c<|im_end|></s>"


def global_batches(examples, batch_size, accumulation, world_size):
    ranks = [
        list(WindowLoader(examples, list, lambda n: n, batch_size, accumulation, rank, world_size, seed=1))
        for rank in range(world_size)
    ]
    assert len({len(shares) for shares in ranks}) == 1
    for start in range(0, len(ranks[0]), accumulation):
        shares = [share for own in ranks for share in own[start : start + accumulation]]
        members = sorted(n for share in shares if not share.filler for n in share.batch)
        assert {share.global_count for share in shares} == {sum(members)}
        yield members


@given(st.integers(1, 30), st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
def test_the_windows_depend_only_on_their_size(size, batch_size, accumulation, world_size):
    found = list(global_batches(range(size), batch_size, accumulation, world_size))
    assert found == list(global_batches(range(size), batch_size * accumulation * world_size, 1, 1))
    assert sorted(n for window in found for n in window) == list(range(size))


def test_each_epoch_has_its_own_order():
    orders = [
        [share.batch for share in WindowLoader(range(9), list, abs, 1, seed=0, epoch=lambda n=n: n)] for n in (0, 1)
    ]
    assert orders[0] != orders[1]
