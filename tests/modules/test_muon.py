import torch

from modules.training.muon import FloatMuon


def test_muon_in_float32_takes_torchs_steps():
    torch.manual_seed(0)
    starts = [torch.randn(shape) for shape in ((8, 24), (24, 8), (8, 24), (16, 16))]
    gradients, moved = [[torch.randn_like(each) for each in starts] for _ in range(3)], []
    for kind in (FloatMuon, torch.optim.Muon):
        weights = [torch.nn.Parameter(each.clone()) for each in starts]
        optimizer = kind(weights, lr=0.1, weight_decay=0.2, momentum=0.9, adjust_lr_fn="match_rms_adamw")
        for step in gradients:
            for weight, gradient in zip(weights, step, strict=True):
                weight.grad = gradient.clone()
            optimizer.step()
        moved.append([weight.detach() - start for weight, start in zip(weights, starts, strict=True)])
    for own, other in zip(*moved, strict=True):  # torch's rounds to bf16
        assert (own - other).norm() < 0.02 * other.norm()
