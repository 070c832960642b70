import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from callbacks.lightning_host import contract_loss
from datamodules import InputError
from datamodules.sft import SFTDataModule
from datamodules.tom import ToMDataModule
from modules.costom import CoSToM
from modules.curvature import CurvatureEstimator, find_extremes, measurement
from modules.curvature.planning import plan_measurement
from modules.curvature.space import Space
from modules.sft import SFT
from tests.dense import Classifier, assert_extremes, classifier_loss, dense_eigenvalues, pictures

BULK = torch.linspace(-1, 1, 150).tolist()
SPECTRA = {
    "plain": [10, 5, *BULK, -3],
    "negative": [3, 2, *BULK, -20],
    "close": [10, 9.995, 5, *BULK],
    "equal": [10, 10, 5, *BULK],
    "crowded": BULK,
    "all negative": [value - 2 for value in BULK],
    "rank one": [4] + [0] * 50,
    "zero": [0] * 20,
    "two": [1, -1],
}


class Quadratic(nn.Module):
    def __init__(self, spectrum):
        super().__init__()
        torch.manual_seed(0)
        rotation = torch.linalg.qr(torch.randn(len(spectrum), len(spectrum), dtype=torch.float64)).Q
        self.matrix = (rotation * torch.tensor(spectrum) @ rotation.T).float()
        self.x = nn.Parameter(torch.randn(len(spectrum)))

    def loss(self, batch):
        return self.x @ self.matrix @ self.x / 2


def measure(module, loss=lambda module, batch: module.loss(batch), batches=(None,), keep=0, **settings):
    estimator = CurvatureEstimator(**settings)
    with estimator.hessian(module, loss, batches, keep) as hessian:
        return estimator.measure(hessian)


@pytest.mark.parametrize("basis_size", [None, 10])
@pytest.mark.parametrize("name", SPECTRA)
def test_the_ends_of_a_known_spectrum_are_found(name, basis_size):
    figures = measure(Quadratic(SPECTRA[name]), basis_size=basis_size, max_products=600).results()
    assert figures["curvature/converged"]
    assert_extremes(figures, torch.tensor(SPECTRA[name], dtype=torch.float64).sort(descending=True).values)


@pytest.mark.parametrize("name", SPECTRA)
def test_a_basis_too_large_for_float32_gives_the_same_ends_in_half_the_memory(name, monkeypatch):
    module, estimator = Quadratic(SPECTRA[name]), CurvatureEstimator()
    monkeypatch.setattr(measurement, "BASIS_BYTES", 1)
    need, _ = plan_measurement(estimator, module, lambda module, batch: module.loss(batch), [None])
    assert need.basis == (10 * 2 + 3 * 4) * len(module.x)
    found = measure(module, max_products=600)
    assert_extremes(found.results(), torch.tensor(SPECTRA[name], dtype=torch.float64).sort(descending=True).values)
    pairs = found.eigenpairs
    misfits = pairs.vectors @ module.matrix - torch.tensor([*pairs.named().values()])[:, None] * pairs.vectors
    assert misfits.norm(dim=1).max() <= 0.002 * max(map(abs, SPECTRA[name]))


@given(st.lists(st.integers(-30, 30), min_size=1, max_size=40), st.integers(1, 4), st.integers(2, 30))
def test_the_residual_is_the_true_one_wherever_the_search_stops(spectrum, top, products):
    matrix = torch.tensor(spectrum, dtype=torch.float64).diag()
    options = {"top": top, "basis_size": 3 * top + 4, "max_products": products}
    found = find_extremes(matrix.mv, Space([[len(spectrum)]], torch.float64), **options)
    values = torch.tensor([*found.largest, found.smallest], dtype=torch.float64)
    misfits = (found.vectors @ matrix - values[:, None] * found.vectors).norm(dim=1)
    scales = values.abs().clamp(0.01 * values.abs().max())
    scales[-1] = scales[-1].clamp(0.25 * values.abs().max())
    assert found.residual == pytest.approx(float((misfits / scales).nan_to_num().max()), rel=1e-6, abs=1e-6)
    torch.testing.assert_close(found.vectors.norm(dim=1), torch.ones_like(values))


@given(st.lists(st.integers(-5, 5), min_size=4, max_size=40), st.integers(1, 4), st.integers(0, 9))
def test_repeated_eigenvalues_are_all_found(spectrum, top, seed):
    diagonal = torch.tensor(spectrum, dtype=torch.float32)
    found = find_extremes(lambda vector: diagonal * vector, Space([diagonal.shape]), top=top, seed=seed)
    assert found.converged
    assert [*found.largest, found.smallest] == pytest.approx([*sorted(spectrum)[::-1][:top], min(spectrum)], abs=5e-3)


def test_the_trace_and_the_density_agree_with_the_spectrum():
    spectrum = torch.tensor([8.0] * 20 + [1.0] * 120 + [-2.0] * 60)
    found = measure(Quadratic(spectrum.tolist()), trace_samples=100, density_samples=40)
    trace, error = found.trace
    assert abs(trace - spectrum.sum()) < 3 * error < 0.15 * spectrum.sum()
    shares = [sum(share for node, share in found.density if abs(node - value) < 0.01) for value in (8, 1, -2)]
    assert shares == pytest.approx([0.1, 0.6, 0.3], abs=0.02)


def test_pyhessian_finds_the_largest_magnitudes():
    figures = measure(Quadratic(SPECTRA["negative"]), estimator="pyhessian").results()
    assert [figures["curvature/lambda_max"], figures["curvature/lambda_2"]] == pytest.approx([-20, 3], rel=0.02)


def language_model(folder, recipe=SFT, **settings):
    torch.manual_seed(0)
    lora_rank = None if settings.get("tuning") == "full" else 1
    module = recipe(name=folder, lora_rank=lora_rank, **settings)
    data = (SFTDataModule if recipe is SFT else ToMDataModule)(module.chat, builtin_sizes=(2, 3, 1))
    data.setup("fit")
    module.configure_model()
    for name, weight in module.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.1)
    return module, data


def test_a_language_model_s_eigenvalues_are_those_of_its_dense_hessian(any_model):
    module, data = language_model(any_model, gradient_checkpointing=True, lora_dropout=0.5)
    module.double()  # a random model can be so sharp that float32 is half a percent off
    first = next(name for name, _ in module.named_parameters() if "lora_A" in name)
    figures = measure(module, contract_loss, data.loss_batches(2, 2), keep=1, parameters=first).results()
    [whole], module.backbone.gradient_checkpointing = data.loss_batches(1, 3), False
    assert_extremes(figures, dense_eigenvalues(module, lambda own: own.loss(whole).mean, lambda name, _: name == first))


def test_the_bridge_s_eigenvalues_are_those_of_its_dense_hessian(tiny):
    module, data = language_model(tiny(), CoSToM, read_layer=0, gradient_checkpointing=True)
    [batch] = data.loss_batches(1, 1)
    figures = measure(module, contract_loss, [batch], parameters="v_proj.lora").results()
    spectrum = dense_eigenvalues(module, lambda own: own.loss(batch).mean, lambda name, _: "v_proj.lora" in name)
    assert_extremes(figures, spectrum)


def test_narrow_weights_are_measured_in_float32(tiny):
    module, data = language_model(tiny())
    for weight in module.parameters():
        weight.data = weight.data.bfloat16()
    [batch], chosen = data.loss_batches(1, 3), "layers.0.self_attn.v_proj.lora"
    spectrum = dense_eigenvalues(module, lambda own: own.loss(batch).mean, lambda name, _: chosen in name)
    assert_extremes(measure(module, contract_loss, [batch], parameters=chosen).results(), spectrum)


def test_bf16_gives_rough_eigenvalues_and_knows_when_to_stop():
    module, (images, classes) = Classifier(), pictures(32, 0)
    figures = measure(module, classifier_loss, [(images, classes)], dtype="bfloat16").results()
    spectrum = dense_eigenvalues(module, lambda own: nn.functional.cross_entropy(own(images.double()), classes))
    assert figures["curvature/converged"]
    assert [figures["curvature/lambda_max"], figures["curvature/lambda_2"]] == pytest.approx(spectrum[:2], rel=0.03)


def test_qlora_has_the_curvature_of_its_unpacked_weights(tiny):
    functional = pytest.importorskip("bitsandbytes.functional")
    (packed, data), (plain, _) = language_model(tiny(), tuning="qlora"), language_model(tiny())
    for name, weight in packed.named_parameters():
        state = getattr(weight, "quant_state", None)
        plain.get_parameter(name).data = functional.dequantize_4bit(weight.data, state) if state else weight.data
    found, expected = (measure(each, contract_loss, data.loss_batches(1, 2), keep=1) for each in (packed, plain))
    assert found.eigenpairs.named() == pytest.approx(expected.eigenpairs.named(), rel=1e-3)


def test_fused_attention_recurrence_tied_weights_and_reentrant_checkpoints_are_differentiated_twice():
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head, self.unused = nn.Embedding(5, 4), nn.Linear(4, 5), nn.Linear(1, 1)
            self.block, self.lstm = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), nn.LSTM(4, 4)
            self.head.weight = self.embed.weight

        def loss(self, ids, run=lambda block, states: checkpoint(block, states, use_reentrant=True)):
            return nn.functional.cross_entropy(self.head(self.lstm(run(self.block, self.embed(ids)))[0]).mT, ids)

    torch.manual_seed(0)
    module, ids = Awkward(), torch.randint(5, (3, 6))
    spectrum = dense_eigenvalues(module, lambda own: own.loss(ids, lambda block, states: block(states)))
    assert_extremes(measure(module, batches=[ids]).results(), spectrum)


def test_what_cannot_fit_is_refused_with_a_setting_that_does(tiny):
    module, data = language_model(tiny(), tuning="full")
    batches = data.loss_batches(1, 1)
    need, _ = plan_measurement(CurvatureEstimator(), module, contract_loss, batches)
    assert need.basis == 35 * 4 * sum(weight.numel() for weight in module.parameters())
    limit = (need.total - need.basis / 2) / 1e9
    with pytest.raises(InputError, match=r"Pass `basis_size=10`"):
        plan_measurement(CurvatureEstimator(memory_gb=limit), module, contract_loss, batches)
    assert (
        plan_measurement(CurvatureEstimator(memory_gb=limit, basis_size=10), module, contract_loss, batches)[0].total
        < limit * 1e9
    )
