"""How far bf16 moves a model's gradient, measured before the model is loaded for training.

Most models lose a few percent. Some hold what matters in small differences between large activations, and their
gradient in bf16 is wrong by its own size. Nothing in a configuration tells the two kinds apart.
"""

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from datamodules.batching import Packer, find_targets
from modules.backbone.backbone import Backbone
from modules.backbone.source import ModelSource

MAX_GRADIENT_ERROR = 0.25  # on a CPU, SmolLM2-135M has 0.05, GPT-2 0.06 and Pythia-70m 0.59
MAX_TOKENS = 64
_TEXT = (
    "The ferry left the harbour an hour late, because fog had settled on the river overnight. Most of the passengers "
    "stayed below and drank tea, while two children on deck counted the buoys. By noon the sky had cleared, and the "
    "captain said that they would reach the island before dark."
)


def bf16_gradient_error(source: ModelSource, device: torch.device) -> float:
    """Return the largest relative error in the loss's gradient at any block's output, on one fixed text.

    The weights stay on the host as they are stored, and `device` holds one block at a time. So the model need not fit
    there, in either precision.
    """
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        backbone = Backbone(source.load_base(source.config.dtype or torch.float32), None, gradient_checkpointing=True)
        backbone.requires_grad_(False).eval()
        copier = _copy_weights_on_use(backbone, device)
        tokens = source.chat.tokenizer.encode(_TEXT)[: min(MAX_TOKENS, source.chat.max_length or MAX_TOKENS)]
        exact = _block_gradients(backbone, tokens, device)
        copier.dtype = torch.bfloat16
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            rounded = _block_gradients(backbone, tokens, device)
    errors = (rounded - exact).norm(dim=1) / exact.norm(dim=1)
    return float(errors.nan_to_num(nan=torch.inf).max())


class _Copier(nn.Module):
    """A parametrisation that gives a weight's copy on a device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.dtype = torch.float32

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.device).to(self.dtype)


def _copy_weights_on_use(backbone: Backbone, device: torch.device) -> _Copier:
    copier = _Copier(device)
    for module in list(backbone.modules()):
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
        for name, _ in list(module.named_parameters(recurse=False)):
            register_parametrization(module, name, copier, unsafe=True)
    return copier


def _block_gradients(backbone: Backbone, tokens: list[int], device: torch.device) -> Tensor:
    """Return the loss's gradient at each block's output, [blocks, tokens x hidden], in float32."""
    rows, slots = Packer("flat").pack([tokens])
    targets = find_targets([tokens], [torch.arange(1, len(tokens)).numpy()], slots)
    rows, targets = move_data_to_device((rows, targets), device)
    layers = range(len(backbone.taps.blocks))
    with backbone.taps.edit(0, Tensor.requires_grad_), backbone.taps.read(layers) as states:
        if backbone.model.get_output_embeddings() is None:  # a reward model, whose new head would give no gradient
            final_states = backbone.final_states(rows, targets.slots)
            direction = torch.randn(final_states.shape[1], generator=torch.Generator().manual_seed(0))
            loss = (final_states.float() * direction.to(device)).sum()
        else:
            loss = -backbone.log_probs(rows, targets).sum()
    with torch.autocast(device.type, enabled=False):
        gradients = torch.autograd.grad(loss, [states[layer] for layer in layers])
    return torch.stack([gradient.flatten().float() for gradient in gradients])
