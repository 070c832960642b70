"""What is meant for a GPU, as far as a CPU can show it."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from datamodules.batching import Packer, find_targets
from modules.backbone import Backbone, LoRA, ModelSource, attention, flex

SEQUENCES = [[*range(10, 110), *range(start, start + 90)] for start in (200, 300, 400)] + [list(range(500, 590))]
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.fixture
def race(tiny, monkeypatch):
    """Gives the logits by SDPA and after a race, in which FlexAttention is `kernel` and takes `seconds` to SDPA's 1."""

    def run(kernel, seconds, architecture="llama", training=False):
        base = ModelSource(tiny(architecture)).load_base(torch.float32)
        backbone, (rows, slots) = (
            Backbone(base, LoRA(3), gradient_checkpointing=True),
            Packer("tree", 300).pack(SEQUENCES),
        )
        slots, trial = torch.tensor([slot for own in slots for slot in own]), flex._trial
        with torch.set_grad_enabled(training):
            expected = backbone.logits(rows, slots)
            monkeypatch.setattr(attention, "_suits_flex", lambda *_: True)
            monkeypatch.setattr(flex, "flex_wins", {})
            monkeypatch.setattr(flex, "_compiled", lambda: kernel)
            monkeypatch.setattr(flex, "_trial", lambda f, x: (trial(f, x)[0], seconds if f.__name__ == "flex" else 1))
            found = backbone.logits(rows, slots)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        if training:
            found.sum().backward()  # recomputation must find the tensors that the forward pass saved
        return list(flex.flex_wins.values())

    return run


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_flex_attention_gives_sdpas_logits_and_is_kept_if_faster(race, architecture):
    assert race(flex_attention, 0.5, architecture) == [True]


def test_a_slower_kernel_is_dropped(race):
    assert race(flex_attention, 2) == [False]


def test_a_kernel_that_disagrees_is_dropped(race):
    assert race(lambda *inputs, block_mask, **options: flex_attention(*inputs, **options), 0.5) == [False]


def test_a_kernel_that_fails_is_dropped_with_a_warning(race):
    with pytest.warns(UserWarning, match="Keeping to SDPA"):
        assert race(None, 0.5, training=True) == [False]


@pytest.mark.parametrize("adapter", [LoRA(3), None])
def test_a_chunked_loss_and_its_gradient_read_nothing_back_from_the_device(tiny, monkeypatch, adapter):
    """A meta tensor has no values, so any read raises."""
    monkeypatch.setattr("modules.backbone.head.GPU_LOGITS", 600 * 32)
    monkeypatch.setattr("torch.is_autocast_enabled", lambda *_: False)  # it does not know that device
    backbone = Backbone(ModelSource(tiny()).load_base(torch.float32), adapter).to("meta")
    rows, slots = Packer().pack(SEQUENCES)
    targets = find_targets(SEQUENCES, [torch.arange(1, 80).numpy()] * 4, slots)
    for batch in (rows, targets):
        vars(batch).update({name: x.to("meta") for name, x in vars(batch).items() if torch.is_tensor(x)})
    totals = targets.totals(backbone.log_probs(rows, targets))
    totals.sum().backward()
    assert totals.shape == (4,)
