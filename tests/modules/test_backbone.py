import pytest
import torch
from transformers import AutoModelForCausalLM

from datamodules import InputError
from datamodules.batching import Packer, find_targets
from modules.backbone import Backbone, LoRA, ModelSource
from modules.backbone.masks import TREE_ARCHITECTURES
from tests.tiny import CONFIGS

TRUNK = list(range(10, 110))
# Together wider than GPT-2's 256 positions, and than several tiles of attention.
SEQUENCES = [TRUNK, [*TRUNK[:40], *range(200, 290)], [*TRUNK[:3], *range(300, 400)], [7, 8], TRUNK[:20]]


def load(folder):
    source = ModelSource(folder)
    return source, Backbone(source.load_base(torch.float32), LoRA(last_layer=1))


def trained_weights(backbone):
    """A new adapter's B is zero, and then so is the gradient of its A."""
    torch.manual_seed(0)
    for name, weight in backbone.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
    return [weight for weight in backbone.parameters() if weight.requires_grad]


def test_every_architecture_that_takes_trees_is_tested():
    assert set(CONFIGS) >= TREE_ARCHITECTURES


@torch.no_grad()
@pytest.mark.parametrize("max_row_tokens", [4096, 200])
def test_packed_logits_equal_those_of_each_sequence_alone(any_model, max_row_tokens):
    source, backbone = load(any_model)
    plain = AutoModelForCausalLM.from_pretrained(any_model)
    for layout in {"flat", "tree" if source.chat.takes_trees else "flat"}:
        rows, slots = Packer(layout, max_row_tokens).pack(SEQUENCES)
        for sequence, own in zip(SEQUENCES, slots, strict=True):
            expected = plain(torch.tensor([sequence])).logits[0]
            torch.testing.assert_close(backbone.eval().logits(rows, torch.tensor(own)), expected, rtol=1e-4, atol=1e-4)


def test_gradients_through_a_wide_tree_equal_the_flat_layout(tiny):
    _, backbone = load(tiny("gemma3_text"))
    weights, found = trained_weights(backbone), []
    for layout in ("tree", "flat"):
        rows, slots = Packer(layout, 200).pack(SEQUENCES)
        logits = backbone.logits(rows, torch.tensor([own[-1] for own in slots]))
        found.append(torch.autograd.grad(logits.square().mean(), weights))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("adapter", [LoRA(1), None])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "bloom"])
def test_log_probs_in_chunks_and_their_gradients_are_those_of_whole_logits(tiny, monkeypatch, architecture, adapter):
    monkeypatch.setattr("modules.backbone.kernels.chunks.CPU_LOGITS", 600 * 30)
    monkeypatch.setattr("modules.backbone.kernels.margins.CPU_LOGITS", 1)
    source = ModelSource(tiny(architecture, 2))
    backbone = Backbone(source.load_base(torch.float32), adapter)
    rows, slots = Packer.for_model(source.chat.takes_trees).pack(SEQUENCES)
    targets = find_targets(SEQUENCES, [torch.arange(1, len(each)).numpy() for each in SEQUENCES], slots)
    weights = trained_weights(backbone)
    whole = (backbone.logits(rows, targets.slots) / 0.7).log_softmax(-1)[targets.index, targets.tokens]
    found, expected = (
        (values, torch.autograd.grad(values.square().mean(), weights))
        for values in (backbone.log_probs_and_states(rows, targets, 0.7)[0], whole)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("training", [False, True])
def test_logits_near_a_thousand_keep_their_differences_in_bf16(tiny, training):
    base = ModelSource(tiny("gpt_neox", 2)).load_base(torch.bfloat16)
    weight, norm = base.get_output_embeddings().weight, base.base_model.final_layer_norm
    weight.data[:, 0], norm.weight.data[0], norm.bias.data[0] = 10, 0, 100
    backbone, (rows, slots) = Backbone(base, LoRA(1)).train(training), Packer().pack([TRUNK])
    targets = find_targets([TRUNK], [torch.arange(1, 100).numpy()], slots)
    with torch.autocast("cpu"):
        found, states = backbone.log_probs_and_states(rows, targets)
    exact, rounded = (
        (states.to(dtype) @ weight.to(dtype).T).float().log_softmax(-1)[targets.index, targets.tokens]
        for dtype in (torch.float64, torch.bfloat16)
    )
    assert (found - exact).abs().max() < 0.05 < (rounded - exact).abs().mean()


def test_an_architecture_not_known_to_be_safe_refuses_a_tree(tiny):
    source, backbone = load(tiny("qwen3_5_text"))
    assert not source.chat.takes_trees
    with pytest.raises(ValueError, match="cannot take a prefix tree"):
        backbone.logits(Packer("tree").pack(SEQUENCES)[0], torch.tensor([0]))


@torch.no_grad()
def test_a_layer_is_its_blocks_output_and_later_blocks_do_not_run(any_model):
    _, backbone = load(any_model)
    rows, _ = Packer("flat").pack([TRUNK])
    hidden = AutoModelForCausalLM.from_pretrained(any_model)(rows.input_ids, output_hidden_states=True).hidden_states
    ran = []
    backbone.taps.blocks[2].register_forward_hook(lambda *_: ran.append(2))
    torch.testing.assert_close(backbone.eval().states(rows, 1), hidden[2])
    assert not ran
    assert not torch.allclose(backbone.states(rows, 3), hidden[4])  # Hugging Face's last one is after the final norm
    assert ran


@torch.no_grad()
def test_taps_add_and_replace_in_the_order_entered(tiny):
    _, backbone = load(tiny())
    rows, _ = Packer().pack([TRUNK[:4]])
    expected = backbone.states(rows, 1) + 2
    expected[0, 3] = 7
    with (
        backbone.taps.add(1, torch.full((32,), 2.0)),
        backbone.taps.replace(1, torch.tensor([3]), torch.full((1, 32), 7)),
    ):
        torch.testing.assert_close(backbone.states(rows, 1), expected)


def test_nothing_is_left_behind_after_an_exception(tiny):
    _, backbone = load(tiny())
    backbone.gradient_checkpointing = True
    rows, _ = Packer().pack([TRUNK])

    def snapshot():
        modules = [(m, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m))) for m in backbone.modules()]
        return (
            modules,
            [layer.disable_adapters for layer in backbone._adapter_layers],
            [p.requires_grad for p in backbone.parameters()],
        )

    before = snapshot()
    for run in (lambda: backbone.states(rows, 2), lambda: backbone.logits(rows, torch.tensor([0]))):
        with pytest.raises(RuntimeError), backbone.adapter(on=False), backbone.taps.add(1, torch.ones(5)):
            run()
    assert snapshot() == before


@pytest.mark.parametrize("layer", [-1, 4])
def test_a_tap_out_of_range_is_refused(tiny, layer):
    with pytest.raises(InputError, match="layers are 0 to 3"), load(tiny())[1].taps.read([layer]):
        pass


def test_the_model_is_loaded_ready_to_train(tiny):
    assert all(module.training for module in load(tiny())[1].modules())


def test_a_quantised_base_passes_gradients_to_the_adapter(tiny):
    pytest.importorskip("bitsandbytes")
    rows, _ = Packer().pack([TRUNK])
    found = []
    for qlora in (True, False):
        base = ModelSource(tiny()).load_base(torch.float32, quantised=qlora)
        torch.manual_seed(0)
        backbone = Backbone(base, LoRA(last_layer=0))
        backbone.states(rows, 0).square().mean().backward()
        assert any(weight.dtype == torch.uint8 for weight in backbone.parameters()) == qlora
        found.append(torch.cat([weight.grad.flatten() for weight in backbone.parameters() if weight.requires_grad]))
    assert torch.cosine_similarity(*found, dim=0) > 0.7
