"""`report --run_dir`, on series that glassfit did not write."""

import pytest

from datamodules import InputError
from recipes.runtime.redrawing import report

HEADER = "step,loss,curvature/loss,curvature/edge,curvature/critical_lr,lr-AdamW,lr-AdamW-momentum"
STEADY = [HEADER, "0,2,2,0.1,0.5,0.1,0.9", "1,1,1,0.2,0.3,0.1,0.9"]


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    monkeypatch.setattr("recipes.runtime.report.Plot.render", lambda _: {"svg": b""})

    def draw(lines):
        (tmp_path / "metrics.csv").write_text("\n".join(lines))
        report(str(tmp_path))
        return (tmp_path / "report.html").read_text("utf-8")

    return draw


def test_a_spreadsheets_copy_gives_the_same_report(drawn):
    clean = drawn(STEADY)
    assert "the peak learning rate is 0.25 times that" in clean
    assert "inside the stable range" in clean
    resaved = ["\ufeff" + HEADER.replace("step", "Step"), "0.0" + STEADY[1][1:], STEADY[2], ",,"]
    assert drawn([line.replace(",", ";") + "\r" for line in resaved]) == clean


@pytest.mark.parametrize(
    ("row", "sign"), [("2,9,9,0.01,40,0.1,0.9", "above its start at step 2"), ("2,nan,,,,,", "not finite at step 2")]
)
def test_a_run_that_diverged_is_not_called_stable(drawn, row, sign):
    page = drawn([*STEADY, row])
    assert sign in page
    assert "stable range" not in page


def test_the_steps_at_which_the_rate_was_too_high_are_named(drawn):
    page = drawn([*STEADY, "2,1,1,0.2,0.05,0.1,0.9"])
    assert "is above it at step 2." in page
    assert "as high as that failed" in page
    assert "as high as that failed" not in drawn(STEADY)


@pytest.mark.parametrize(
    ("column", "title"), [("curvature/lambda_max", "Sharpness"), ("probes/y/layer_0/accuracy", "Probe accuracy")]
)
def test_one_column_of_a_monitor_is_drawn(drawn, column, title):
    assert title in drawn([f"step,{column}", "0,0.5", "1,0.6"])


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["step,loss,phase", "0,1,train"], "line 2: `phase` is 'train'"),
        (["step;loss", "0;0,5"], "line 2: `loss` is '0,5'"),
        (["epoch,loss", "0,1"], "whole number under `step`"),
        (["step,reward", "0,1"], "nothing to draw"),
    ],
)
def test_what_cannot_be_drawn_is_refused_by_its_cause(drawn, lines, cause):
    with pytest.raises(InputError, match=cause):
        drawn(lines)
