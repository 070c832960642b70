"""A run remembers what it trained on, through checkpoints and exports, and no later score includes it."""

import json
import shutil

import pytest
import yaml

from datamodules import InputError
from recipes.ppo import PPORecipe
from recipes.sft import SFTRecipe
from tests.runs import UNWATCHED, results, run, write_problems

SPACES = ["--model.reward=tests.rewards:spaces", "--data.max_new_tokens=2"]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rows(numbers):
    return [{"prompt": f"secret {n}", "completion": f"reply {n}"} for n in numbers]


def prompts(cli, split):
    return {example.prompt for example in cli.datamodule.examples[split]}


@pytest.fixture(scope="module")
def fitted(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flags = ["--model.name", tiny(depth=1), "--data.path", write(folder / "rows.jsonl", rows(range(100)))]
    flags += ["--data.seed=3", "--seed_everything=7", "--data.batch_size=45", "--trainer.limit_predict_batches=0"]
    return run("sft", "fit", folder / "run", *flags)


@pytest.fixture
def export(fitted):
    return f"--model.name={fitted.folder.path / 'export'}"


def test_an_export_or_a_checkpoint_alone_is_validated_on_its_runs_own_rows(fitted, export, tmp_path):
    for name, model in {"a": export, "b": f"--ckpt_path={fitted.folder.checkpoint('last')}"}.items():
        assert prompts(run("sft", "validate", tmp_path / name, model), "val") == prompts(fitted, "val")
        assert results(tmp_path / name)["val/loss"] == pytest.approx(results(fitted.folder.path)["val/loss"])
        assert results(tmp_path / name)["data/val/seen_prompts"] == 0


def test_after_rows_are_added_no_trained_row_is_scored(fitted, tmp_path):
    folder = shutil.copytree(fitted.folder.path, tmp_path / "run")
    longer = write(tmp_path / "longer.jsonl", rows(range(130)))
    scored = run("sft", "validate", folder, "--ckpt_path=last", "--data.path", longer, "--data.val_fraction=0.5")
    found = results(folder / "validate-1")
    assert not prompts(scored, "val") & prompts(fitted, "train")
    assert found["val/examples"] + found["data/val/seen_prompts"] == 65
    assert found["val/examples"] <= 40
    assert "Left out of the validation score" in (folder / "validate-1/report.html").read_text("utf-8")


def test_another_seed_leaves_trained_rows_out_and_a_split_of_trained_rows_is_refused(fitted, export, tmp_path):
    scored = run("sft", "validate", tmp_path / "a", export, "--data.seed=4", "--data.val_fraction=0.6")
    assert prompts(scored, "val") <= prompts(fitted, "val")
    assert results(tmp_path / "a")["data/val/seen_prompts"] == 60 - len(prompts(scored, "val"))
    with pytest.raises(InputError, match="All 20 test rows were trained on"):
        run("sft", "test", tmp_path / "b", export, "--data.test_fraction=0.2")
    assert not (tmp_path / "b").exists()


def test_a_chain_of_exports_remembers_every_run_also_once_merged_and_moved(fitted, export, tmp_path):
    fresh = write(tmp_path / "fresh.jsonl", rows([300]))
    later = write(tmp_path / "later.jsonl", rows(range(200, 208)))
    run("ppo", "fit", tmp_path / "ppo", export, *SPACES, "--data.path", later, "--data.val_fraction=0")
    run("ppo", "test", tmp_path / "rewarded", "--model.name", tmp_path / "ppo/export", "--data.test_path", fresh)
    assert "tests.rewards:spaces" in (tmp_path / "rewarded/config.yaml").read_text()
    PPORecipe.call(["export", f"--run_dir={tmp_path / 'ppo'}", "--merge=true", f"--output={tmp_path / 'merged'}"])
    moved = shutil.move(tmp_path / "merged", tmp_path / "elsewhere/model")
    everything = write(tmp_path / "all.jsonl", rows([*range(100), *range(200, 210)]))
    scored = run("sft", "test", tmp_path / "test", "--model.name", moved, "--data.test_path", everything)
    assert prompts(scored, "test") == prompts(fitted, "val") | {"secret 208", "secret 209"}
    assert results(tmp_path / "test")["data/test/seen_prompts"] == 98
    card = (moved / "README.md").read_text("utf-8")
    assert "| sft | `rows.jsonl` | 2 | 7 |\n| ppo | `later.jsonl` |" in card


def test_an_export_describes_its_training_and_holds_nothing_of_the_rows(fitted):
    folder = fitted.folder.path / "export"
    training = json.loads((folder / "glassfit.json").read_text())["training"]
    assert (training["step"], training["seed"], training["data"]["seed"]) == (2, 7, 3)
    assert yaml.safe_load((folder / "README.md").read_text().split("---")[1])["library_name"] == "peft"
    fingerprints = fitted.datamodule.training_fingerprints()
    private = [b"secret 1", str(fitted.folder.path.parent).encode()]
    private += [form for key in fingerprints for form in (str(key).encode(), key.to_bytes(8, "little", signed=True))]
    for path in folder.iterdir():
        content = path.read_bytes()
        assert not any(text in content for text in private), path


def test_an_export_without_its_record_says_that_it_cannot_know(fitted, tmp_path, capsys):
    published = shutil.copytree(fitted.folder.path / "export", tmp_path / "published")  # the test's cache is empty
    with pytest.raises(InputError, match=r"trained on rows\.jsonl, which is not here"):
        run("sft", "validate", tmp_path / "run", "--model.name", published)
    data = f"--data.path={fitted.folder.path.parent / 'rows.jsonl'}"
    scored = run("sft", "validate", tmp_path / "run", "--model.name", published, data)
    assert prompts(scored, "val") == prompts(fitted, "val")
    assert "data/val/seen_prompts" not in results(tmp_path / "run")
    assert "There is no record" in capsys.readouterr().out


def test_a_run_is_refused_once_the_export_that_it_began_from_has_been_trained_further(fitted, tmp_path):
    first = shutil.copytree(fitted.folder.path, tmp_path / "first")
    run("sft", "fit", tmp_path / "second", "--model.name", first / "export", "--trainer.limit_predict_batches=0")
    run("sft", "fit", first, "--ckpt_path=last", "--trainer.max_epochs=2")
    with pytest.raises(InputError, match="Put export-step-2"):
        SFTRecipe.call(["fit", f"--run_dir={tmp_path / 'second'}", "--ckpt_path=last"])


def test_a_bridge_scores_no_trained_dialogue_of_a_reversed_file(tiny, tmp_path):
    asked = [{"question": "What does Ana want?", "answer": "rope", "choices": ["rope", "salt"]}]
    dialogues = [{"dialogue": [f"Ana: I need {n}.", "Bo: Yes."], "questions": asked} for n in range(20)]
    flags = ["--model.name", tiny(depth=2), "--data.source=jsonl", "--data.batch_size=14", *UNWATCHED]
    fitted = run("costom", "fit", tmp_path / "run", *flags, "--data.path", write(tmp_path / "a.jsonl", dialogues))
    tested = {scene.turns for scene in fitted.datamodule.scenes["test"]}
    flags = ["--model.name", tmp_path / "run/export", "--data.source=jsonl"]
    flags += ["--data.path", write(tmp_path / "b.jsonl", dialogues[::-1])]
    again = run("costom", "test", tmp_path / "again", *flags)
    assert {scene.turns for scene in again.datamodule.scenes["test"]} == tested
    run("costom", "test", tmp_path / "more", *flags, "--data.test_fraction=0.5")
    assert [results(tmp_path / "more")[key] for key in ("test/n", "data/test/seen_prompts")] == [4, 6]


def test_a_planner_is_not_tested_on_the_problems_that_its_walks_started_from(tmp_path):
    write_problems(tmp_path / "problems", 10)
    flags = ["--data.source=pddl", f"--data.path={tmp_path / 'problems'}", "--data.counts=[16,2,0,0]"]
    flags += ["--model.name=scratch-1x32", "--data.plans=random_walk", "--data.max_new_tokens=2", *UNWATCHED]
    fitted = run("plansformer", "fit", tmp_path / "run", *flags)
    assert results(tmp_path / "run")["data/test/seen_prompts"] == 0
    tested = run("plansformer", "test", tmp_path / "test", "--model.name", tmp_path / "run/export", UNWATCHED[1])
    assert [each.name for _, each in tested.datamodule.tests] == [each.name for _, each in fitted.datamodule.tests]
    assert [results(tmp_path / "test")[key] for key in ("test/n", "data/test/seen_prompts")] == [2, 8]
