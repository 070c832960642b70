"""Which server's replies a run keeps when its teacher's URL changes."""

import json

import pytest

from datamodules import InputError
from recipes.anneal import AnnealRecipe
from tests.runs import results
from tests.servers import mock_server, prose


def write_traces(folder, url):
    flags = ["--teacher.name=m", "--teacher.retries=0", "--teacher.concurrency=1", "--data.count=2"]
    AnnealRecipe.call(["traces", f"--run_dir={folder}", f"--teacher.url={url}", *flags])


def test_an_unfinished_run_keeps_its_replies_and_any_other_asks_the_new_server(tmp_path):
    with (
        mock_server(lambda request: prose(request) if len(to_first) <= 4 else (503, "")) as (first, to_first),
        mock_server(prose) as (second, to_second),
        mock_server(prose) as (third, to_third),
    ):
        with pytest.raises(InputError, match="503"):
            write_traces(tmp_path / "run", first)
        for _ in range(2):
            write_traces(tmp_path / "run", second)
            assert len(to_second) == 12 - 4
        write_traces(tmp_path / "other", second)
        assert results(tmp_path / "other")["teacher/requests"] == 4
        write_traces(tmp_path / "run", third)
        assert len(to_third) == 12
    assert json.loads((tmp_path / "run/servers.json").read_text()) == {"teacher": [third]}
