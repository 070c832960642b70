"""The instruments on a plain Hugging Face model, and the switch for the fast paths."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from datamodules import InputError
from datamodules.probing import ProbeSet
from datamodules.sft import SFTDataModule
from modules import SFT
from modules.curvature import CurvatureTracker, Sample
from modules.probing import probe_layers, read_states

TEXTS = [[0, 40, 41, 42, 43], [0, 40, 41, 50], [0, 60, 61]]


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(("architecture", "passes"), [("llama", 1), ("gemma2", 1), ("qwen3_5_text", 3)])
def test_a_plain_model_s_states_are_its_hidden_states_and_trees_take_one_pass(tiny, architecture, passes, wrapped):
    model = AutoModelForCausalLM.from_pretrained(tiny(architecture))
    embedding = model.get_input_embeddings()
    if wrapped:
        model = get_peft_model(model, LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    outputs = [model(torch.tensor([ids]), output_hidden_states=True).hidden_states for ids in TEXTS]
    expected = torch.stack([torch.stack([states[layer + 1][0, -1] for states in outputs]) for layer in (0, 2)])
    calls = []
    embedding.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(read_states(model, ProbeSet(TEXTS), [0, 2]), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == passes


def test_probing_finds_a_label_that_the_last_token_gives_and_reports_its_controls(tiny):
    examples = [[0, 100 + index, 40 + index % 2] for index in range(80)]
    data = ProbeSet(examples, {"odd": [index % 2 for index in range(80)]}, texts=["same words"] * 80)
    results = probe_layers(AutoModelForCausalLM.from_pretrained(tiny()), data, [0], folds=4).results
    assert results["probes/odd/layer_0/accuracy"] > 0.95
    for control in ("control/majority", "control/words", "layer_0/control/permuted"):
        assert results[f"probes/odd/{control}"] < 0.7
    assert results["probes/odd/layer_0/control/pca_10"] > 0.9  # the last token is most of the state


def test_a_tracker_finds_the_dense_hessian_s_top_eigenvalue():
    torch.manual_seed(0)
    module = torch.nn.Linear(40, 1, bias=False)
    inputs = torch.randn(64, 40)
    tracker = CurvatureTracker(lambda model, batch: model(batch).square().mean())
    first = tracker.measure(module, Sample([inputs]))
    dense = torch.linalg.eigvalsh(2 * inputs.T @ inputs / 64)
    assert first["curvature/lambda_max"] == pytest.approx(dense[-1].item(), rel=1e-3)


def test_without_fast_paths_a_model_holds_no_class_of_ours_and_has_the_same_gradient(tiny, monkeypatch):
    def run(switch):
        monkeypatch.setenv("GLASSFIT_FAST_PATHS", switch)
        torch.manual_seed(0)
        module = SFT(name=tiny())
        module.configure_model()
        data = SFTDataModule(module.chat, builtin_sizes=(2, 2, 1))
        data.setup("fit")
        loss = module.loss(data.loss_batches(1, 2)[0]).mean
        gradients = torch.autograd.grad(loss, [weight for weight in module.parameters() if weight.requires_grad])
        ours = [layer for layer in module.backbone.model.modules() if type(layer).__module__.startswith("modules.")]
        return loss, gradients, ours, module.backbone.model.config._attn_implementation

    fast_loss, fast_gradients, swapped, fast_attention = run("1")
    plain_loss, plain_gradients, not_swapped, plain_attention = run("0")
    assert swapped and fast_attention != "sdpa"
    assert not not_swapped and plain_attention == "sdpa"
    torch.testing.assert_close((fast_loss, fast_gradients), (plain_loss, plain_gradients), atol=1e-5, rtol=1e-4)
    with pytest.raises(InputError, match="GLASSFIT_FAST_PATHS must be 0 or 1"):
        run("maybe")
