import pytest

from recipes.runtime import metrics_log
from recipes.runtime.metrics_log import MetricsLog
from recipes.runtime.run_folder import RunFolder


@pytest.fixture
def log(tmp_path, monkeypatch):
    """A log that saves whenever it is given metrics."""
    monkeypatch.setattr(metrics_log, "SAVE_EVERY_SECONDS", 0)
    return MetricsLog(RunFolder(tmp_path))


def test_later_steps_are_appended_and_each_step_has_one_row(log, tmp_path):
    file = tmp_path / "metrics.csv"
    log.log_metrics({"loss": 9, "lr": 1}, 0)
    with file.open() as first_version:
        for step in (1, 2):
            log.log_metrics({"loss": 9 - step}, step)
            log.log_metrics({"lr": 2}, step)
        log.flush()
        assert first_version.read().split() == ["step,loss,lr", "0,9,1", "1,8,2", "2,7,2"]
    log.log_metrics({"lr": 3}, 2)
    log.log_metrics({"val": 5}, 3)
    log.flush()
    assert file.read_text().split() == ["step,loss,lr,val", "0,9,1,", "1,8,2,", "2,7,3,", "3,,,5"]


def test_a_resumed_run_drops_a_line_that_was_cut_short_and_the_steps_that_it_repeats(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,loss,lr\n0,9,1\n1,8,1\n2,7")
    MetricsLog(RunFolder(tmp_path), first_step=1).flush()
    assert (tmp_path / "metrics.csv").read_text().split() == ["step,loss,lr", "0,9.0,1.0"]
