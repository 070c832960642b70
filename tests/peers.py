"""Setting a module beside one of TRL's trainers, on the same adapter."""

import torch

TRL_ON_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


@torch.no_grad()
def save_moved_adapter(module, folder):
    """Move the adapter away from the reference, and export it."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.02, generator=generator)
    module.export(folder)


def adapter_gradients(network):
    gradients = {name: weight.grad for name, weight in network.named_parameters() if weight.requires_grad}
    assert max(gradient.abs().max() for gradient in gradients.values()) > 0.01
    return gradients
