import numpy as np
import pandas
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from transformers import AutoModelForCausalLM

from datamodules import InputError
from datamodules.probing import ProbeSet
from modules.evaluation.classification import score_classifiers
from modules.probing import Probes, fit_probes, read_states, score_baselines, survey_layers
from modules.sft import SFT


def made_states(examples, hidden):
    """Correlated units of very different sizes, one of them constant, and labels that they partly tell."""
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(examples, 5))
    states = causes @ rng.normal(size=(3, 5, hidden)) + rng.normal(size=(3, examples, hidden))
    states = states * rng.lognormal(size=hidden) + 5
    states[:, :, 0] = 0.1
    noisy = causes + rng.normal(size=causes.shape) / 2
    labels = {
        "binary": (noisy[:, 0] > 0.5).tolist(),
        "three": [["x", "y", "z"][n] for n in noisy[:, :3].argmax(1)],
        "partial": [int(value > 0) if n % 3 else None for n, value in enumerate(noisy[:, 4])],
    }
    return torch.tensor(states).float(), labels


def reference(c=1.0):
    return LogisticRegression(C=c, tol=1e-10, solver="newton-cholesky")


@pytest.mark.parametrize(("examples", "hidden"), [(200, 12), (40, 70)])
@pytest.mark.parametrize(("c", "standardise"), [(1, True), (10, False), (0.01, True)])
def test_logistic_probes_give_scikit_learn_s_probabilities(examples, hidden, c, standardise):
    states, labels = made_states(2 * examples, hidden)
    known = {name: values[:examples] for name, values in labels.items()}
    probes = fit_probes(states[:, :examples], known, c=c, standardise=standardise, tolerance=1e-4)
    for name, values in known.items():
        rows, probe = [n for n, value in enumerate(values) if value is not None], probes.labels[name]
        assert probe.converged
        for layer, found in zip(states.double().numpy(), probe.logits(states).softmax(2), strict=True):
            layer = StandardScaler(with_std=standardise).fit(layer[:examples]).transform(layer)
            model = reference(c).fit(layer[rows], [values[n] for n in rows])
            assert probe.classes == model.classes_.tolist()
            np.testing.assert_allclose(found, model.predict_proba(layer), atol=5e-3)


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
@pytest.mark.parametrize("name", ["binary", "three"])
def test_difference_of_means_picks_the_nearest_centroid(name):
    states, labels = made_states(100, 12)
    found = fit_probes(states, labels, method="mean_difference").predict(states)[name]
    assert found == [NearestCentroid().fit(layer, labels[name]).predict(layer).tolist() for layer in states.numpy()]


@pytest.mark.parametrize("classes", [2, 4])
def test_scores_are_scikit_learn_s_with_ties(classes):
    torch.manual_seed(0)
    truth = torch.randint(classes, (300,))
    logits = torch.randn(2, 40, classes)[:, torch.randint(10, (300,)) * 4 + truth * (torch.rand(300) < 0.7)]
    for own, score in zip(logits, score_classifiers(logits, truth, range(300)), strict=True):
        chances = own.double().softmax(1)
        area = roc_auc_score(truth, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
        f1 = f1_score(truth, own.argmax(1), average="binary" if classes == 2 else "macro")
        assert [score["auroc"], score["f1"]] == pytest.approx([area, f1], abs=1e-5)


def test_copies_within_a_group_do_not_narrow_the_intervals():
    torch.manual_seed(0)
    truth = torch.randint(2, (80,))
    logits = torch.randn(1, 80, 2) + torch.eye(2)[truth]
    [once] = score_classifiers(logits, truth, range(80))
    [copied] = score_classifiers(logits.repeat(1, 5, 1), truth.repeat(5), [*range(80)] * 5)
    assert copied == pytest.approx(once, abs=0.005)  # the error of 400 resamples
    area, ones = once["auroc"], int(truth.sum())  # Hanley and McNeil's standard error
    spread = (ones - 1) * (area / (2 - area) - area**2) + (79 - ones) * (2 * area**2 / (1 + area) - area**2)
    error = ((area * (1 - area) + spread) / (ones * (80 - ones))) ** 0.5
    assert once["auroc_high"] - once["auroc_low"] == pytest.approx(2 * 1.96 * error, rel=0.25)


def test_a_split_by_group_stops_the_leak_that_a_split_by_row_has():
    torch.manual_seed(0)
    states, label = torch.randn(1, 60, 100).repeat(1, 5, 1), {"noise": torch.randint(2, (60,)).repeat(5)}
    by_row, by_group = (ProbeSet(range(300), label, groups=groups) for groups in (None, [*range(60)] * 5))
    assert survey_layers(states, by_row, folds=5).results["probes/noise/layer_0/accuracy"] > 0.95
    results = survey_layers(states, by_group, folds=5).results
    assert results["probes/noise/layer_0/accuracy_low"] < 0.5 < results["probes/noise/layer_0/accuracy_high"]
    assert results["probes/noise/n"] == 300


def test_the_controls_are_what_they_say():
    states, labels = made_states(400, 12)
    truth, held_out = np.array(labels["three"]), np.arange(400) >= 200
    texts = [f"a {value}" if n % 2 else "a" for n, value in enumerate(truth)]
    data = ProbeSet(range(400), {"three": truth}, texts=texts, held_out=held_out)
    results = survey_layers(states, data, layers=[4, 7, 9], pca=[2]).results
    model = make_pipeline(StandardScaler(), PCA(2), reference()).fit(states[1, :200].double(), truth[:200])
    assert results["probes/three/layer_7/control/pca_2"] == model.score(states[1, 200:].double(), truth[200:])
    assert results["probes/three/layer_7/control/permuted"] < 0.55 < 0.65 < results["probes/three/layer_7/accuracy"]
    assert results["probes/three/control/majority"] == max(np.mean(truth[200:] == guess) for guess in "xyz")
    assert 0.6 < results["probes/three/control/words"] < 0.75  # half of the texts tell, and a third of the rest are hit


def test_saved_probes_predict_the_same(tmp_path):
    states, labels = made_states(60, 12)
    (probes := fit_probes(states[:, :40], {name: values[:40] for name, values in labels.items()})).save(tmp_path / "p")
    assert Probes.load(tmp_path / "p").predict(states[:, 40:]) == probes.predict(states[:, 40:])
    (tmp_path / "q").write_text("not probes")
    with pytest.raises(InputError, match="damaged"):
        Probes.load(tmp_path / "q")


def test_states_are_those_of_each_example_alone(any_model):
    examples, positions = [[5, 6, 7, 8], [5, 6, 9], [5, 6, 7, 8], [11] * 14], [-1, 1, slice(1, 3), -2]
    data, plain = ProbeSet(examples, {"x": [0, 1, 0, 1]}, positions), AutoModelForCausalLM.from_pretrained(any_model)
    alone = [plain(torch.tensor([ids]), output_hidden_states=True).hidden_states[1:4] for ids in examples]
    expected = [torch.cat(own)[:, at].reshape(3, -1, 32).mean(1) for own, at in zip(alone, positions, strict=True)]
    for module in (SFT(name=any_model), nn.ModuleDict({"model": plain})):
        found = read_states(module, data, [0, 1, 2], batch_size=3)
        torch.testing.assert_close(found, torch.stack(expected, 1), atol=1e-4, rtol=1e-4)


def test_the_permuted_control_is_at_chance_where_the_classes_lie_far_apart():
    torch.manual_seed(0)
    classes = torch.arange(800) % 2
    states, data = torch.randn(1, 800, 4) + 20 * classes[:, None], ProbeSet(range(800), {"y": classes})
    for seed in range(4):
        results = survey_layers(states, data, method="mean_difference", seed=seed).results
        assert results["probes/y/layer_0/control/permuted"] == pytest.approx(0.5, abs=0.12)


def test_a_shuffled_table_s_columns_stay_in_step():
    table = pandas.DataFrame({"ids": [[n] for n in range(6)], "y": range(6)}).sample(frac=1, random_state=0)
    data = ProbeSet(table.ids, {"y": table.y})
    assert [data.examples[n][0] for n in range(6)] == data.labels["y"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("positives", "expected"), [(40, 0.5), (42, 42 / 80)])
def test_the_cross_validated_majority_scores_as_always_guessing_the_commonest_class(seed, positives, expected):
    data = ProbeSet([[1]] * 80, {"label": [row < positives for row in range(80)]})
    assert score_baselines(data, folds=4, seed=seed) == {"probes/label/control/majority": expected}
