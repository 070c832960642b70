import json
import multiprocessing
from functools import partial

import numpy as np
import pytest
import torch
from lightning import LightningModule, Trainer
from scipy.special import softmax
from scipy.stats import ttest_rel
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from torch import distributed
from torchmetrics import MetricCollection

from datamodules import InputError
from modules.evaluation import (
    GroupedAccuracy,
    GroupedAUROC,
    GroupedF1,
    GroupedMean,
    PairedDifference,
    mean_with_interval,
    paired_difference,
)
from modules.evaluation.classification import score_classifiers
from tests.processes import _fork

ITEMS = 45
BATCH = 8


def sample(classes):
    rng = np.random.default_rng(0)
    truth = rng.integers(classes, size=ITEMS)
    logits = rng.normal(size=(ITEMS, classes)) + np.eye(classes)[truth]
    groups = [f"story {index}" for index in rng.integers(12, size=ITEMS)]
    return torch.from_numpy(logits), torch.from_numpy(truth), groups


def score_in_batches(classes, starts, between_batches=lambda metric: None):
    """All five metrics on the batches that begin at `starts`."""
    logits, truth, groups = sample(classes)
    arguments = {
        GroupedAccuracy(): [logits.argmax(1) == truth],
        GroupedMean(): [logits[:, 0]],
        PairedDifference(): [logits[:, 0], logits[:, 1]],
        GroupedAUROC(num_classes=classes): [logits, truth],
        GroupedF1(num_classes=classes): [logits, truth],
    }
    results = {}
    for metric, columns in arguments.items():
        for start in starts:
            rows = slice(start, start + BATCH)
            metric.update(*(column[rows] for column in columns), groups=groups[rows])
            between_batches(metric)
        results |= metric.compute()
    return results


@pytest.mark.parametrize("classes", [2, 3])
def test_values_are_scikit_learns_and_intervals_are_the_functions(classes):
    logits, truth, groups = sample(classes)
    results = score_in_batches(classes, range(0, ITEMS, BATCH))
    probabilities = softmax(logits.numpy(), 1)
    independent = {
        "accuracy": accuracy_score(truth, logits.argmax(1)),
        "f1": f1_score(truth, logits.argmax(1), average="binary" if classes == 2 else "macro"),
        "auroc": roc_auc_score(truth, probabilities[:, 1] if classes == 2 else probabilities, multi_class="ovr"),
        "mean": logits[:, 0].mean().item(),
    }
    assert {key: results[key] for key in independent} == pytest.approx(independent)
    [expected] = score_classifiers(logits[None], truth, groups)
    expected |= mean_with_interval("mean", logits[:, 0].tolist(), groups)
    expected |= paired_difference("difference", logits[:, 0].tolist(), logits[:, 1].tolist(), groups)
    assert results == expected


def test_items_without_groups_are_independent_and_reset_forgets_them():
    first, second = np.random.default_rng(0).normal(size=(2, 9))
    metric = PairedDifference("gain")
    metric.update([7], [0])
    metric.reset()
    assert metric(first[:4], second[:4])["gain"] == pytest.approx((first - second)[:4].mean())
    metric(first[4:], second[4:])
    result = metric.compute()
    assert (result["gain_low"], result["gain_high"]) == pytest.approx(ttest_rel(first, second).confidence_interval())


def test_casting_the_module_rounds_nothing_and_no_state_is_saved():
    def cast(metric):
        holder = torch.nn.ModuleList([metric]).to(torch.bfloat16).half()
        assert not holder.state_dict() and not list(holder.buffers())

    starts = range(0, ITEMS, BATCH)
    assert score_in_batches(2, starts, cast) == score_in_batches(2, starts)


def _score_on_two_ranks(folder):
    def run(rank):
        distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        dealt = score_in_batches(3, range(rank * BATCH, ITEMS + BATCH, 2 * BATCH))  # the last batch of one is empty
        lopsided = score_in_batches(3, range(0, ITEMS, BATCH) if rank else [ITEMS])
        (folder / f"{rank}.json").write_text(json.dumps([dealt, lopsided]))

    second = multiprocessing.Process(target=partial(run, 1))
    second.start()
    run(0)
    second.join()


def test_two_ranks_agree_with_one_process_even_if_one_has_no_items(tmp_path):
    _fork(_score_on_two_ranks, tmp_path, 0)
    expected = score_in_batches(3, range(0, ITEMS, BATCH))
    for rank in (0, 1):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [expected, expected]


def test_a_users_module_logs_a_collection_in_bf16():
    class Classifier(LightningModule):
        def __init__(self):
            super().__init__()
            self.scores = MetricCollection([GroupedAUROC("val/auroc"), GroupedF1("val/f1")])

        def validation_step(self, batch):
            logits, target, stories = batch
            self.scores.update(logits, target, groups=stories)

        def on_validation_epoch_end(self):
            self.log_dict(self.scores.compute())
            self.scores.reset()

    logits, truth, groups = sample(2)
    loader = torch.utils.data.DataLoader(list(zip(logits, truth, groups, strict=True)), BATCH)
    trainer = Trainer(accelerator="cpu", precision="bf16-true", logger=False, enable_progress_bar=False)
    [logged] = trainer.validate(Classifier(), loader, verbose=False)
    [expected] = score_classifiers(logits.bfloat16().double()[None], truth, groups)
    assert logged == pytest.approx({f"val/{key}": expected[key] for key in expected if "accuracy" not in key})


@pytest.mark.parametrize(
    ("metric", "arguments", "message"),
    [
        (GroupedAccuracy, [[0, 2]], "whether each item is right"),
        (PairedDifference, [[1, 2], [1]], "differ in length"),
        (GroupedF1, [[0.7], [1]], "a class is a whole number"),
        (GroupedAUROC, [[0.7], [2]], "num_classes=2"),
        (GroupedAUROC, [[[1, 2, 3]], [1]], "got the shapes"),
    ],
)
def test_arguments_that_would_give_a_wrong_score_are_refused(metric, arguments, message):
    with pytest.raises(InputError, match=message):
        metric().update(*arguments)
