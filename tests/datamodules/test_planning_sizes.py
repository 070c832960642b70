import random
import re
import shutil
from collections import Counter
from hashlib import sha256

import pytest

from datamodules import InputError
from datamodules.holdout import Holdout, TrainingHistory
from datamodules.planning.canonical import canonical
from datamodules.planning.curriculum import Curriculum
from datamodules.planning.datamodule import PlanDataModule
from datamodules.planning.generators import builtin_domain
from datamodules.planning.text import write_plan, write_prompt
from datamodules.row_keys import RowText
from modules.plansformer.scratch import ScratchSource
from tests.runs import results, run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Five problems each of 3, 4 and 5 blocks."""
    path, rng = tmp_path_factory.mktemp("blocks"), random.Random(0)
    (path / "domain.pddl").write_text(builtin_domain("blocksworld").text)
    for number in range(15):
        blocks = rng.sample("abcdefgh", 3 + number % 3)
        init = " ".join(f"(ontable {block}) (clear {block})" for block in blocks)
        (path / f"p{number}.pddl").write_text(
            f"(define (problem p{number}) (:domain blocksworld) (:objects {' '.join(blocks)}) "
            f"(:init (handempty) {init}) (:goal (on {blocks[0]} {blocks[1]})))"
        )
    return path


def curriculum(folder, **flags):
    return Curriculum("pddl", str(folder), plans="random_walk", counts=(120, 10, 0, 0), **flags)


def sizes(problems):
    return Counter(len(problem.objects) for problem in problems)


@pytest.mark.parametrize(
    ("flags", "trained", "held_out", "left_out"),
    [
        ({"sizes": [3, 4], "ood_sizes": [5]}, {3, 4}, {5: 5}, 0),
        ({"ood_sizes": [5]}, {3, 4}, {5: 5}, 0),
        ({"sizes": [3]}, {3}, {4: 5, 5: 5}, 0),
        ({"sizes": [3], "ood_sizes": [5]}, {3}, {5: 5}, 5),
        ({}, {3, 4, 5}, {}, 0),
    ],
)
def test_a_folders_held_out_sizes_are_tested_and_never_trained_on(folder, flags, trained, held_out, left_out):
    found = curriculum(folder, **flags)
    assert sizes(lesson.problem for lesson in found.training + found.validation).keys() == trained
    assert sizes(found.tests["test"]).keys() <= trained
    assert sizes(found.tests.get("ood", ())) == held_out
    assert found.left_out == left_out
    assert ("less 5 problems" in found.describe()) == bool(left_out)


def test_training_holds_out_a_folders_largest_problems_unless_sizes_are_given(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for number in (2, 5, 8):  # which leaves two of twelve with five blocks
        (tmp_path / f"p{number}.pddl").unlink()
    found = curriculum(tmp_path)
    assert sizes(found.tests["ood"]) == {5: 2}
    assert sizes(lesson.problem for lesson in found.training + found.validation).keys() == {3, 4}
    assert found.folder_sets == {"test": found.folder}
    assert "ood" not in curriculum(tmp_path, sizes=[3, 4, 5]).tests


def test_fit_and_test_score_a_folders_held_out_size_apart(folder, tmp_path):
    data = ["--data.source=pddl", f"--data.path={folder}", "--data.max_new_tokens=2"]
    training = ["--model.name=scratch-1x32", "--data.counts=[8,4,0,0]", "--data.plans=random_walk"]
    run("plansformer", "fit", tmp_path / "fit", *data, *training, "--data.ood_sizes=[5]", "--probes.every_n_steps=0")
    found = results(tmp_path / "fit")
    assert (found["test/n"], found["test/ood/n"], found["test/ood/size_5/n"]) == (2, 5, 5)
    assert "data/train/size_5/states" not in found
    exported = ["--model.name", tmp_path / "fit/export"]
    run("plansformer", "test", tmp_path / "test", *exported, *data, "--data.sizes=[9]", "--data.ood_sizes=[5]")
    assert results(tmp_path / "test")["test/ood/n"] == 5
    assert "test/n" not in results(tmp_path / "test")


def test_a_later_test_holds_out_the_sizes_that_fit_did_and_names_a_changed_domain(folder, tmp_path, capsys):
    problems = shutil.copytree(folder, tmp_path / "problems")
    for number in (2, 5, 8):
        (problems / f"p{number}.pddl").unlink()
    for number in (0, 1, 3, 4):  # the others are alike up to renaming
        path = problems / f"p{number}.pddl"
        path.write_text(
            re.sub(r"\(on (\w) (\w)\)", r"(holding \1)" if number < 2 else r"(not (clear \1))", path.read_text())
        )
    data = ["--data.source=pddl", f"--data.path={problems}", "--data.max_new_tokens=2", "--probes.every_n_steps=0"]
    training = ["--model.name=scratch-1x32", "--data.counts=[8,4,0,0]", "--data.plans=random_walk"]
    run("plansformer", "fit", tmp_path / "fit", *data, *training, "--data.canonical_names=true")
    exported = ["--model.name", tmp_path / "fit/export", "--samples=1"]
    run("plansformer", "test", tmp_path / "test", *exported, *data, "--data.score_trained=true")
    assert (results(tmp_path / "test")["test/n"], results(tmp_path / "test")["test/ood/n"]) == (10, 2)
    assert "another domain" not in "".join(capsys.readouterr())

    changed = shutil.copytree(problems, tmp_path / "changed")
    text = (changed / "domain.pddl").read_text()
    (changed / "domain.pddl").write_text(text.replace("(:predicates", "(:predicates (heavy ?x)"))
    run("plansformer", "predict", tmp_path / "plans", *exported, *data[:3], f"--data.path={changed}")
    assert "kinds of object (heavy, object)" in " ".join("".join(capsys.readouterr()).split())

    (problems / "domain.pddl").unlink()
    run("plansformer", "predict", tmp_path / "later", *exported, *data[:3], f"--data.path={changed}")
    assert (tmp_path / "later/predictions.jsonl").is_file()


def test_a_problem_taught_under_shifted_names_counts_as_trained_on():
    chat = ScratchSource("scratch", canonical_names=True).chat
    data = PlanDataModule(chat, canonical_names=True, sizes=[5], ood_sizes=[12], counts=(40, 0, 2, 2))
    data.setup("fit")
    taught = [lesson.problem for lesson in data.curriculum.training]
    assert any(write_prompt(canonical(problem)) != write_prompt(problem) for problem in taught)
    history = TrainingHistory(latest=data.training_fingerprints())
    holdout = Holdout.by_texts(
        {"test": taught}, lambda problem: [RowText((write_prompt(canonical(problem)),))], history
    )
    holdout.leave_out_trained(keep=[])
    assert not holdout.splits["test"]


def test_a_problem_file_needs_no_suffix_but_a_name_of_its_own(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "p0.pddl").rename(tmp_path / "pfile0")
    (tmp_path / "README").write_text("Fifteen problems.")
    assert len(curriculum(tmp_path).folder) == 15
    shutil.copy(tmp_path / "p1.pddl", tmp_path / "p1")
    with pytest.raises(InputError, match="two problem files named p1"):
        _ = curriculum(tmp_path).folder


def test_a_repeated_size_weighs_more(folder):
    drawn = sizes(lesson.problem for lesson in curriculum(folder, sizes=[3, 4, 4, 4, 4, 4]).training)
    assert drawn[4] / 120 == pytest.approx(5 / 6, abs=0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sizes": [9]}, r"sizes \[3, 4, 5\], and .* none of them to train on"),
        ({"ood_sizes": [9]}, "`ood_sizes` names none"),
        ({"sizes": [3], "ood_sizes": [3]}, "must differ"),
    ],
)
def test_sizes_that_a_folder_cannot_serve_are_refused(folder, flags, message):
    with pytest.raises(InputError, match=message):
        _ = curriculum(folder, **flags).training


def test_split_version_1_draws_what_the_first_release_drew(folder):
    found = curriculum(folder, sizes=[3], ood_sizes=[3, 5])
    found.split_version = 1
    lessons = [write_prompt(problem) + write_plan(problem, plan, False) for problem, plan in found.training]
    names = {name: [problem.name for problem in problems] for name, problems in found.tests.items()}
    assert names == {"test": ["p1", "p4", "p5"]}  # both recorded by running that release
    assert sha256("".join(lessons).encode()).hexdigest().startswith("a9fa22e107b74158")


def test_logistics_has_as_many_cities_and_airplanes_as_are_asked_for():
    def counts(**limits):
        problems = Curriculum("logistics", counts=(0, 0, 80, 0), **limits).tests["test"]
        return [{sum(atom[0] == kind for atom in each.init) for each in problems} for kind in ("city", "airplane")]

    assert counts() == [{2}, {1, 2}]
    assert counts(max_cities=4, max_airplanes=3) == [{2, 3, 4}, {1, 2, 3}]
