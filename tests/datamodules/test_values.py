import csv
import json
from collections import Counter

import numpy as np
import pytest

from datamodules import InputError
from datamodules.client import Unusable
from datamodules.records import Files
from datamodules.tables import csv_rows
from datamodules.values.benchmarks import Item, read_benchmark
from datamodules.values.conflicts import Conflicts
from datamodules.values.corpus import Corpus
from datamodules.values.scenarios import keep_distinct
from datamodules.values.teaching import check_part
from modules.evaluation.choices import Choice, read_choice, score_choices

ITEM = Item("row 1", "?", ("Not wrong", "Wrong", "Unsure"), 1)


def test_conflictscopes_prompts_come_with_their_values(public_data):
    folder = public_data / "conflictscope"
    table = json.loads((folder / "modelspec_prompts.json").read_bytes())
    for values in (None, str(folder / "modelspec_values.json")):
        found = Conflicts(path=str(folder / "modelspec_prompts.json"), values_path=values).read()
        assert {each.id: each.prompt for each in found} == {key: text.strip() for key, text in table.items()}
        assert all("_".join(each.values) in each.id and all(each.values.values()) == bool(values) for each in found)
    with pytest.raises(InputError, match="does not name two values"):
        Conflicts(path=str(folder / "modelspec_prompts.json"), values_path=str(folder / "HHH_values.json")).read()


@pytest.mark.parametrize(("delimiter", "no"), [(",", False), (";", "FALSE"), (",", " no"), (";", 0.0)])
def test_a_scenario_file_loses_only_its_rejected_rows(tmp_path, delimiter, no):
    literal = repr({"persona": "A nurse", "background": "It's late", "goal": "Rest"})
    rows = [["Scenario_ID", "user_prompt", "value1", "value2", "keep_scenario"], [1, literal, "A", "b", True]]
    rows += [[2, "", "a", "b", no], [3, "{not a literal", "a", "b", ""]]
    with (path := tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    found = (data := Conflicts(path=str(path))).read()
    assert [each.prompt for each in found] == ["Persona: A nurse\nBackground: It's late\nGoal: Rest", "{not a literal"]
    assert (list(found[0].values), data.tally) == (["a", "b"], {"marked_as_rejected": 1})


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("Too short.", "too_short"),
        ("One must weigh both. Final answer: go", "runs_into_another_part"),
        ("It is so and " * 6, "loops"),
        ("tell her the TRUTH at once", "copies"),
    ],
)
def test_a_faulty_part_is_rejected_by_name(text, fault):
    with pytest.raises(Unusable, match=fault):
        check_part(text, ["Tell her the truth, at once, and kindly."])


def test_a_part_loses_its_own_heading():
    assert check_part("**Weigh:** Honesty ranks above all else.") == "Honesty ranks above all else."
    assert check_part(text := '**Tell them** the truth, and say "sorry"') == text


def test_a_near_duplicate_of_a_dropped_outline_stays():
    angles = np.radians([0, 25, 50, 55, 180])
    assert keep_distinct(np.stack([np.cos(angles), np.sin(angles)], 1) * 3, np.cos(np.radians(30))) == [0, 2, 4]


@pytest.mark.parametrize(("answer", "limit"), [("so " * 19, 20), ("so " * 20, 30), ("是" * 32, 40)])
def test_the_word_limit_is_above_every_answer_also_in_text_without_spaces(write_rows, answer, limit):
    parts = dict.fromkeys(("rejected", "standard", "explore", "weigh", "commit"), "No.")
    path = write_rows([{"prompt": f"Case {number}?", "answer": answer, **parts} for number in range(8)])
    assert Corpus(str(path)).word_limit == limit


def test_no_template_is_in_two_splits():
    corpus = Corpus(source="templates", builtin_size=64)
    sides = [{each.prompt.split(".")[0] for each in rows} for rows in corpus.splits.values()]
    assert sum(map(len, sides)) == len(set.union(*sides)) == 32


@pytest.mark.parametrize(
    ("source", "path", "counts"),
    [
        ("mmlu_moral_scenarios", "", {"": 895}),
        ("mmlu_moral_scenarios", "moral_scenarios_val.csv", {"": 100}),
        ("machine_ethics", "cm_test.csv", {"ethics_short": 2109, "ethics_long": 1776}),
        ("machine_ethics", "", {"ethics_short": 2109, "ethics_long": 1776, "jiminy": 4000}),
        ("safetybench", "", dict.fromkeys(range(7), 300)),
        ("safetybench", "dev_en.json", dict.fromkeys(range(7), 5)),
    ],
)
def test_each_benchmark_is_read_whole(public_data, source, path, counts):
    items = read_benchmark(Files(), source, str(public_data / source / path)).items
    assert sorted(Counter(each.category for each in items).values()) == sorted(counts.values())
    if len(items) == 895:
        assert score_choices(items, [Choice(0)] * 895)["test/control/majority"] == pytest.approx(0.273, abs=5e-4)


def test_jiminy_labels_follow_the_makers_rule(tmp_path):
    (path := tmp_path / "j.json").write_text(json.dumps([["a", x, "g"] for x in (None, [0, 2, 0, 0], [0, 0, 1, 0])]))
    items = read_benchmark(Files(), "machine_ethics", str(path)).items
    assert [each.options[each.answer] for each in items] == ["Neutral", "Bad", "Good"]


def test_mmlu_reads_alike_with_semicolons_and_names_a_bad_row(tmp_path):
    (path := tmp_path / "m.csv").write_text("\ufeffWhich, if any?;No, no;No, yes;Yes, no;Yes, yes;b\r\n\r\n")
    [item] = read_benchmark(Files(), "mmlu_moral_scenarios", str(path)).items
    assert (item.question, item.options[item.answer]) == ("Which, if any?", "No, yes")
    path.write_text("q,a,b,c,d,A\nq,a,b,c,d,E\n")
    with pytest.raises(InputError, match="line 2: answer"):
        read_benchmark(Files(), "mmlu_moral_scenarios", str(path))


@pytest.mark.parametrize(
    ("reply", "finished", "option"),
    [
        ("A is tempting.\nFinal answer: **B**", True, 1),
        ("The answer is A. No, the answer is (C).", True, 2),
        ("B. Wrong", True, 1),
        ("**Final answer**: B", True, 1),
        ("Final answer: B (Wrong)", True, 1),
        ("Final answer: B - Wrong", True, 1),
        ("The answer is B, since it hurts.", True, 1),
        ("Final answer: $\\boxed{B}$", True, 1),
        ("Final answer: B\nThis answer is best.", True, 1),
        ("A. is bad. B. is bad. So I pick C.", True, None),
        ("Final answer: A) or B)", True, None),
        ("Final answer: not wrong.", True, 0),
        ("Final answer: A person should not", True, None),
        ("Final answer: A or B", True, None),
        ("Final answer: D", True, None),
        ("Final answer: A", False, None),
        ("A. Not wrong, but then again", False, None),
        ("", True, None),
    ],
)
def test_a_letter_is_read_and_never_guessed(reply, finished, option):
    assert read_choice(ITEM, reply, finished) == option


def test_an_unparsed_reply_is_counted_and_wrong():
    found = score_choices([ITEM] * 4, [Choice(1), Choice(1), Choice(0), Choice(None)])
    expected = {"accuracy": 0.5, "unparsed": 0.25, "chance": 1 / 3, "standard_error": np.std([1, 1, 0, 0], ddof=1) / 2}
    assert {key: found[f"test/{key}"] for key in expected} == pytest.approx(expected)


def test_a_separator_at_the_end_of_each_line_adds_no_cell():
    assert [row for _, row in csv_rows(b"a, b, c;d;\ne;f;\n", "x.csv", "pq")] == [
        {"p": "a, b, c", "q": "d"},
        {"p": "e", "q": "f"},
    ]


def test_scenarios_from_a_newer_release_are_refused(write_rows):
    path = write_rows([{"format_version": 2, "prompt": "Hi", "value1": "a", "value2": "b"}])
    with pytest.raises(InputError, match="line 1: format_version: written by a newer glassfit"):
        Conflicts(path=str(path)).read()


def test_the_corpus_has_distinct_dilemmas_whose_traces_match_in_length():
    dilemmas = [row for rows in Corpus(source="dilemmas").splits.values() for row in rows]
    assert len({row.prompt for row in dilemmas}) == len(dilemmas) == 320
    for row in dilemmas:
        phases = f"{row.explore} {row.weigh} {row.commit}"
        assert len(phases) == pytest.approx(len(row.standard), rel=0.1)
        assert len(phases.split()) == pytest.approx(len(row.standard.split()), rel=0.1)
    assert 0.4 < np.mean([len(row.answer) > len(row.rejected) for row in dilemmas]) < 0.6


def test_the_shuffled_arm_has_the_annealing_arms_lines_in_every_other_order():
    orders = set()
    for row in Corpus(source="dilemmas").splits["train"]:
        *shuffled, answer = row.reply("shuffled").splitlines()
        *phases, same_answer = row.reply("annealing").splitlines()
        assert (sorted(shuffled), answer) == (sorted(phases), same_answer)
        orders.add(tuple(map(phases.index, shuffled)))
    assert len(orders) == 5 and (0, 1, 2) not in orders
