"""Rows are tokenised once, and what the cache holds is used only where tokenising again would give the same."""

import multiprocessing
import os
import pickle
import signal
import time
from datetime import timedelta

import datasets
import psutil
import pytest

from datamodules import InputError
from datamodules.batching import ChatFormat, WindowLoader
from datamodules.downloads import cache_folder
from datamodules.dpo import DPODataModule
from datamodules.sequences import Mapped
from datamodules.sft import SFTDataModule
from datamodules.text.cache import entries
from datamodules.tom import ToMDataModule
from datamodules.tom.batches import encode_scenes
from datamodules.tom.lessons import LossInputs
from datamodules.tom.scene import by_conversation
from random_models import make_tokenizer

FORK = multiprocessing.get_context("fork")


def chats(count, reply="salt"):
    turns = [[("user", f"rope {n}"), ("assistant", f"{reply} {n}" * (1 + n % 3))] for n in range(count)]
    return [{"messages": [{"role": role, "content": text} for role, text in pair]} for pair in turns]


def load(chat, path, kind=SFTDataModule, **flags):
    data = kind(chat, path=str(path), **{"val_fraction": 0} | flags)
    data.setup("fit")
    return data


def tokens(data, split="train"):
    return [(row.ids.tolist(), row.trained.tolist()) for row in data.encoded[split]]


def stored(name="*"):
    return sorted((cache_folder() / "tokens").glob(f"*/{name}"))


@pytest.fixture
def writes(monkeypatch, tmp_path_factory):
    """Gives the number of entries that have been written, by any process that is forked from here."""
    log, write_whole = tmp_path_factory.mktemp("log") / "writes", entries._write_whole
    log.touch()

    def logged(entry, write):
        with log.open("a") as file:
            file.write("x")
        write_whole(entry, write)

    monkeypatch.setattr(entries, "_write_whole", logged)
    return lambda: len(log.read_text())


@pytest.fixture
def two_workers(monkeypatch):
    for name, value in {"cpu_count": lambda: 2, "ROWS_PER_WORKER": 4}.items():
        monkeypatch.setattr(f"datamodules.text.cache.workers.{name}", value)
    for module in ("workers", "tokens", "corpus"):
        monkeypatch.setattr(f"datamodules.text.cache.{module}.CHUNK_ROWS", 3)


def test_workers_give_the_templates_own_ids_in_the_files_order(chat, write_rows, two_workers):
    rows = chats(40)
    data = load(chat, write_rows(rows))
    expected = [chat.tokenizer.apply_chat_template(row["messages"])["input_ids"] for row in rows]
    assert [ids for ids, _ in tokens(data)] == expected
    assert (data.census["train"].rows, data.census["train"].tokens) == (40, sum(map(len, expected)))
    [path] = stored("tokens.arrow")
    assert [ids for [ids] in datasets.Dataset.from_file(str(path))["ids"]] == expected


def test_workers_name_the_first_faulty_row_and_leave_no_entry(chat, write_rows, two_workers):
    rows = chats(40)
    rows[20] = rows[24] = {"messages": [{"role": "narrator", "content": "rope"}]}
    with pytest.raises(InputError, match=r"line 21: .*narrator"):
        load(chat, write_rows(rows))
    assert not stored()
    assert not [child for child in multiprocessing.active_children() if child.name.startswith("ForkProcess")]


def test_a_second_start_writes_nothing_and_says_the_same(chat, write_rows, writes, caplog, monkeypatch):
    rows = [row | {"note": "x", "desirable": n != 3} for n, row in enumerate(chats(30))]
    path = write_rows(rows)
    monkeypatch.chdir(path.parent)
    first = load(chat, path.name, val_fraction=0.2, max_length=20)
    assert writes() == 3
    caplog.clear()
    second = load(ChatFormat(make_tokenizer()), path, val_fraction=0.2, max_length=20)  # a resume's path is absolute
    assert writes() == 3
    assert "Columns not used: note. Rows left out: 1 with a reply marked as bad" in caplog.text
    assert (tokens(second), tokens(second, "val"), second.census) == (tokens(first), tokens(first, "val"), first.census)
    assert second.training_fingerprints() == first.training_fingerprints()
    assert list(second.digests().values()) == list(first.digests().values())
    assert tokens(pickle.loads(pickle.dumps(second))) == tokens(first)


def with_added_token():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["rope 1"])
    return ChatFormat(tokenizer)


def with_other_template():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "salt" + tokenizer.chat_template
    return ChatFormat(tokenizer)


CHANGES = {
    "a row of the same length": {"rows": chats(12, "SALT")},
    "the tokenizer": {"chat": with_added_token},
    "the template": {"chat": with_other_template},
    "train_on_prompts": {"train_on_prompts": True},
    "keep_control_tokens": {"keep_control_tokens": True},
    "max_length": {"max_length": 24},
    "too_long": {"too_long": "drop"},
    "the split": {"seed": 1},
    "columns": {"columns": {"system": "note"}},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_stale_entry_is_never_used(chat, write_rows, change, monkeypatch, tmp_path):
    def tokenise(rows=None, chat=lambda: chat, **flags):
        extra = [{"instruction": "<|im_end|>", "output": "salt " * n} for n in (1, 30)]
        path = write_rows([row | {"note": "needs"} for row in [*(rows or chats(12)), *extra]])
        os.utime(path, (0, 0))
        return tokens(load(chat(), path, **{"val_fraction": 0.1, "max_length": 48} | flags))

    before = tokenise()
    after = tokenise(**CHANGES[change])
    monkeypatch.setenv("GLASSFIT_CACHE", str(tmp_path / "empty"))
    assert before != after == tokenise(**CHANGES[change])


def test_a_folders_entry_is_stale_once_a_number_is_written_otherwise(chat, tmp_path):
    for written in ("3.1", "3.10"):
        (tmp_path / "train.jsonl").write_text(f'{{"question": "Which?", "answer": {written}}}')
        assert load(chat, tmp_path).examples["train"][0].completion == written


DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_entry_with_any_damaged_file_is_written_again(chat, write_rows, writes, damage):
    path = write_rows(chats(12))
    expected = tokens(load(chat, path))
    for number, file in enumerate(stored(), 1):
        DAMAGE[damage](file)
        assert tokens(load(chat, path)) == expected
        assert writes() == 2 + number
    assert number == 8


class Slow(SFTDataModule):
    started = None

    def _encode(self, examples, counts):
        if self.started:
            self.started.set()
            time.sleep(self.pause)
        return super()._encode(examples, counts)


def start_slowly(chat, path, pause):
    def work():
        Slow.started, Slow.pause = started, pause
        load(chat, path, Slow)

    started = FORK.Event()
    (process := FORK.Process(target=work)).start()
    assert started.wait(60)
    return process


def test_a_second_rank_waits_for_the_entry_that_the_first_is_writing(chat, write_rows, writes):
    rows = chats(12)
    first = start_slowly(chat, path := write_rows(rows), pause=0.5)
    data = load(chat, path, Slow)
    first.join()
    assert (first.exitcode, writes()) == (0, 2)
    assert [ids for ids, _ in tokens(data)] == [
        chat.tokenizer.apply_chat_template(row["messages"])["input_ids"] for row in rows
    ]


def test_a_killed_writer_leaves_no_worker_no_lock_and_nothing_that_is_used(chat, write_rows, two_workers):
    first = start_slowly(chat, path := write_rows(chats(40)), pause=600)
    workers = psutil.Process(first.pid).children()
    assert len(workers) == 2
    os.kill(first.pid, signal.SIGKILL)
    assert list((cache_folder() / "tokens").glob("*.partial"))
    assert len(tokens(load(chat, path, Slow))) == 40
    assert not list((cache_folder() / "tokens").glob("*.partial"))
    first.join()
    assert not [worker for worker in workers if worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE]


def test_a_file_that_changes_while_it_is_read_is_refused(chat, write_rows):
    class Racing(SFTDataModule):
        def _row_texts(self, example):
            write_rows(chats(12, "water"))
            return super()._row_texts(example)

    with pytest.raises(InputError, match="changed while it was being read"):
        load(chat, write_rows(chats(12)), Racing)
    assert not stored()


def test_a_cache_that_cannot_be_written_only_costs_time(chat, write_rows, monkeypatch, tmp_path, caplog):
    expected = tokens(load(chat, path := write_rows(chats(5))))
    monkeypatch.setenv("GLASSFIT_CACHE", str(path / "under a file"))
    assert tokens(load(chat, path)) == expected
    assert "tokens are not kept" in caplog.text


def test_entries_go_after_a_month_without_use_and_only_their_owner_reads_them(chat, write_rows):
    paths = [write_rows(chats(count), f"{count}.jsonl") for count in (3, 4, 5)]
    for path in paths[:2]:
        load(chat, path)
    for file in stored():
        os.utime(file.parent, (long_ago := time.time() - timedelta(days=31).total_seconds(), long_ago))
    for path in paths[1:]:
        load(chat, path)
    assert sorted(len(datasets.Dataset.from_file(str(file))) for file in stored("tokens.arrow")) == [4, 5]
    assert (cache_folder() / "tokens").stat().st_mode & 0o077 == 0


def test_pairs_that_are_left_out_keep_the_others_beside_their_tokens(chat, write_rows, two_workers):
    rejected = ["water", "salt", "rope " * 90]
    rows = [{"instruction": f"ask {n}", "chosen": "salt", "rejected": rejected[n % 3]} for n in range(30)]
    data = load(chat, write_rows(rows), DPODataModule, max_length=60)
    assert (data.equal_sides["train"], data.census["train"].dropped) == (10, 10)
    assert [pair.chosen.texts[0] for pair in data.pairs["train"]] == [f"ask {n}" for n in range(0, 30, 3)]
    for pair, sides in zip(data.pairs["train"], data.encoded["train"], strict=True):
        assert all(f"{pair.chosen.texts[0]}<|im_end|>" in chat.decode(side.ids) for side in sides)


def test_a_dialogue_is_stored_once_and_its_queries_come_back_whole(chat, write_rows):
    questions = [{"question": f"Who {n}?", "answer": "Al", "choices": ["Al", "Bo", "Cy"]} for n in range(5)]
    rows = [{"dialogue": [f"Al: {n} " + "rope, salt; " * 100, "Bo: Yes."], "questions": questions} for n in range(8)]
    data = ToMDataModule(chat, "jsonl", str(write_rows(rows)), val_fraction=0, test_fraction=0)
    data.teach(LossInputs(wrong_choices=True))
    data.setup("fit")
    expected = [encode_scenes(scenes, chat, 2048, 32) for scenes in by_conversation(data.scenes["train"])]
    found = data.train_dataloader().examples
    assert [list(map(vars, queries)) for queries in found] == [list(map(vars, queries)) for queries in expected]
    bytes_of_one_exchange_each = 4 * sum(len(queries[0].exchange.ids) for queries in expected)  # of twenty
    assert max(file.stat().st_size for file in stored("tokens.arrow")) < 2 * bytes_of_one_exchange_each


def test_a_resumed_loader_fetches_no_row_of_its_finished_steps():
    fetched = []
    loader = WindowLoader(Mapped(fetched.append, range(100)), list, lambda _: 1, batch_size=10)
    loader.load_state_dict({"seed": None, "epoch": 0, "windows": 9})
    assert len(list(loader)) == 1
    assert fetched == list(range(90, 100))
