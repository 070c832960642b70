"""Models and adapters on the hub: one commit for a whole run, and failures by their real cause."""

import errno
import json
import os
import shutil

import huggingface_hub
import pytest
import torch
import yaml
from huggingface_hub.utils._http import default_client_factory
from peft import AutoPeftModelForCausalLM

from datamodules import InputError
from modules.backbone import Backbone, ModelSource
from tests.hub import Hub
from tests.recipes.test_provenance import change_a_weight, fit
from tests.runs import weights

IDS = torch.arange(20)[None]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    hub = Hub()
    huggingface_hub.set_client_factory(hub.client)
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


def logits(name, **options):
    return Backbone.of(ModelSource(str(name), **options), torch.float32).model(IDS).logits


def test_a_run_and_its_export_keep_their_commit_when_the_branch_moves(hub, tiny, tmp_path):
    first = hub.push("lab/base", model := shutil.copytree(tiny(depth=2), tmp_path / "model"))
    fit(tmp_path / "unbroken", "--model.name=lab/base", steps=2)
    fit(tmp_path / "run", "--model.name=lab/base")
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["model"]["revision"] == first
    assert json.loads((tmp_path / "run/run.json").read_text())["model"]["revision"] == first
    expected = logits(tmp_path / "unbroken/export")

    change_a_weight(model)
    (model / "chat_template.jinja").write_text("Changed. " + (model / "chat_template.jinja").read_text())
    second = hub.push("lab/base", model)
    shutil.rmtree(tmp_path / "cache")
    assert ModelSource("lab/base").revision == second
    fit(tmp_path / "run", "--ckpt_path=last", steps=2)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    torch.testing.assert_close(logits(tmp_path / "run/export"), expected, rtol=0, atol=0)
    torch.testing.assert_close(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/export")(IDS).logits, expected)
    with pytest.raises(InputError, match=r"was trained on\. Name their commit with `revision`"):
        logits(tmp_path / "run/export", revision="main")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_an_adapter_loads_by_its_hub_id_and_then_without_the_hub(hub, tiny, tmp_path, monkeypatch, is_mirror):
    hub.is_mirror = is_mirror
    hub.push("lab/base", tiny(depth=2))
    fit(tmp_path / "run", "--model.name=lab/base", "--model.lora_rank=4", "--model.lr=0.1")
    commit = hub.push("lab/adapter", tmp_path / "run/export")
    expected = logits(tmp_path / "run/export")
    assert not torch.allclose(expected, logits("lab/base"), atol=1e-2)
    torch.testing.assert_close(logits("lab/adapter"), expected)
    fit(tmp_path / "further", "--model.name=lab/adapter")
    recorded = yaml.safe_load((tmp_path / "further/config.yaml").read_text())["model"]
    assert (recorded["revision"], recorded["lora_rank"]) == (commit, 4)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    torch.testing.assert_close(logits("lab/adapter"), expected)


@pytest.mark.parametrize(
    ("name", "revision", "status", "cause"),
    [
        ("lab/other", None, None, "the hub has no such model"),
        ("./no/such/folder", None, None, "there is no such folder"),
        ("lab/base", "v9", None, "no such revision"),
        ("lab/base", None, 429, r"limiting your requests \(HTTP 429\)"),
        ("lab/base", None, 503, "answered HTTP 503"),
        ("lab/empty", None, None, "neither a transformers model nor a PEFT adapter"),
        ("lab/newer", None, None, r"does not know its type, llama9\. Upgrade transformers"),
    ],
)
def test_a_failure_names_its_cause(hub, tiny, tmp_path, name, revision, status, cause):
    hub.push("lab/base", tiny(depth=2))
    hub.push("lab/empty", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama9"}))
    hub.push("lab/newer", tmp_path)
    hub.status = status
    with pytest.raises(InputError, match=cause):
        ModelSource(name, revision=revision)


def test_a_disk_that_fills_while_the_weights_download_is_named(hub, tiny, monkeypatch):
    def fill(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    hub.push("lab/base", tiny(depth=2))
    source = ModelSource("lab/base")
    monkeypatch.setattr("huggingface_hub.file_download.http_get", fill)
    with pytest.raises(InputError, match=r"No space left on device\. Make room"):
        source.load_base(torch.float32)


def test_a_runs_config_serves_another_model_without_its_commit(hub, tiny, tmp_path):
    hub.push("lab/base", tiny(depth=2))
    other = hub.push("lab/other", tiny(depth=1))
    fit(tmp_path / "first", "--model.name=lab/base")
    fit(tmp_path / "second", f"--config={tmp_path / 'first/config.yaml'}", "--model.name=lab/other")
    assert yaml.safe_load((tmp_path / "second/config.yaml").read_text())["model"]["revision"] == other
