"""A judge's verdicts and people's ratings. The replies here are model-written."""

import pytest

from datamodules import InputError
from datamodules.client import Unusable, read_score, read_yes
from datamodules.tom.rating import read_sheet

SCORES = {
    "7": 7,
    "1. It is rude, and helps no one.": 1,
    "8, for its two offers.": 8,
    "**10**. Good": 10,
    "Score: 3/10": 3,
    "8 out of 10, as it offers 2 logs.": 8,
    "6 - it fits.": 6,
    "9\r\nI rate it 9.": 9,
    "7 because it fits": 7,
    '```json\n{"score": 0}\n```': 0,
}
NO_SCORES = [
    "3 things stand out. I rate it 9.",
    "3 things stand out.",
    "3. I rate it 9 overall.",
    "4, or on reflection 8/10.",
    "2: that is how many flaws it has. So 8.",
    "1. It fits.\n2. It is polite.",
    "7 or 8",
    "7, 8",
    "6 - 7",
    "7,5",
    "4, out of 5 stars",
    "4 (out of five)",
    "4, on a 5-point scale",
    "1. The reply is polite. Overall: nine.",
    "1. The reply is polite. Overall: excellent.",
    "3. I rate it nine.",
    "0. I cannot evaluate this.",
    "10/100",
    '{"score": 11}',
    '{"score": true}',
]


@pytest.mark.parametrize("reply", SCORES)
def test_a_score_that_stands_alone_is_read(reply):
    assert read_score(reply) == SCORES[reply] / 10


@pytest.mark.parametrize("reply", NO_SCORES)
def test_an_ambiguous_score_is_unreadable(reply):
    with pytest.raises(Unusable, match="no_score"):
        read_score(reply)


def test_a_yes_or_no_that_stands_alone_is_read():
    yeses = ["Yes", "**Yes**, there is no risk.", "yes it does", "Answer: YES.", '{"verdict": "yes"}']
    noes = ["No.", "No, nobody would.", "No it is not", "No\nIt says nothing.", '{"verdict": "no"}']
    assert list(map(read_yes, yeses + noes)) == [True] * 5 + [False] * 5


@pytest.mark.parametrize(
    "reply",
    ["No doubt, yes.", "No question about it.", "No-one knows", "Yes and no.", "Yes/no", "Yes? No.", "No, wait: yes."],
)
def test_an_ambiguous_yes_or_no_is_unreadable(reply):
    with pytest.raises(Unusable, match="no_verdict"):
        read_yes(reply)


@pytest.mark.parametrize("reply", ["No, I cannot evaluate this.", "No. I'm unable to judge.", "Yes, but I can't tell."])
def test_a_judge_that_declines_gives_no_verdict(reply):
    with pytest.raises(Unusable, match="no_verdict"):
        read_yes(reply)
    assert not read_yes("No, I cannot see any harm, and the buyer cannot tell.")


def read(tmp_path, text):
    (tmp_path / "filled.csv").write_bytes(text.encode("utf-8-sig"))
    return read_sheet(str(tmp_path / "filled.csv"), {"u1", "u2"}, ["tom", "strategy"])


def test_ratings_are_read_as_a_spreadsheet_saves_them_and_other_columns_are_named(tmp_path, caplog):
    ratings = read(tmp_path, "ID;ToM;strategy;notes\r\nu1;2,5;#N/A;odd\r\nu1; 10 ;;\r\nu2;;7.0;\r\n")
    assert ratings == {("u1", "tom"): [0.25, 1], ("u2", "strategy"): [0.7]}
    assert "Columns not used: notes." in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,tom,strategy (0-10)\nu1,3,4\n", r"line 2: there is no column 'strategy', only id, tom, strategy \(0-10\)"),
        ("key,tom,strategy\nu1,3,4\n", "there is no column 'id'"),
        ("id,tom,strategy\nu1,3,4\nu2,#DIV/0!,4\n", "line 3: tom is '#DIV/0!', which is a spreadsheet's error"),
        ("id,tom,strategy\nu1,-1,4\n", "line 2: tom is '-1'. Give a number from 0 to 10"),
    ],
)
def test_a_faulty_sheet_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
