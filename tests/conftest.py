import functools
import gc
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from datamodules.batching import ChatFormat
from random_models import make_tokenizer
from tests.tiny import CONFIGS, save_model

torch.set_num_threads(1)  # tiny models gain nothing from more, and test files run side by side
pytest.register_assert_rewrite("tests.runs", "tests.processes")
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name != "recipes")  # long files first, so workers end together


def pytest_collection_finish():
    gc.freeze()  # or a fifth of a tiny run goes on searching the libraries for garbage


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny random model of an architecture. A run's time goes by its depth."""

    @functools.cache
    def save(architecture="llama", depth=4):
        return save_model(tmp_path_factory.mktemp(architecture), architecture, depth)

    return save


@pytest.fixture(params=CONFIGS)
def any_model(request, tiny):
    return tiny(request.param)


@pytest.fixture(scope="session")
def chat():
    return ChatFormat(make_tokenizer(), takes_trees=True)


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("GLASSFIT_TEST_DATA"):
        pytest.skip("GLASSFIT_TEST_DATA does not name a folder of public data")
    return Path(os.environ["GLASSFIT_TEST_DATA"])


@pytest.fixture
def write_rows(tmp_path):
    def write(rows, name="rows.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return path

    return write


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's cache, or sends the user's key."""
    monkeypatch.setenv("GLASSFIT_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def stages_in_process(monkeypatch):
    """A study's stages run here, since starting a process takes longer than any. Gives their folders, in order."""
    from tests.runs import RECIPES

    started, call = [], subprocess.call

    def run_here(command, **options):
        if command[1:2] != ["-m"] or not command[2].startswith("recipes."):
            return call(command, **options)
        started.append(Path(command[4].removeprefix("--run_dir=")))
        RECIPES[command[2].removeprefix("recipes.")].call(command[3:])

    monkeypatch.setattr("subprocess.call", run_here)
    return started
