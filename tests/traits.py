"""A saved vector for a tiny model, and its states by plain transformers."""

import torch
from transformers import AutoConfig

from modules.steering import Steering

LAYER = 0


def save_vector(path, model, seed=0):
    width = AutoConfig.from_pretrained(model).hidden_size
    vector = torch.randn(width, generator=torch.Generator().manual_seed(seed)) / 10
    Steering({LAYER: vector}, str(model), str(model)).save(path)
    return vector


@torch.no_grad()
def layer_states(model, ids):
    return model(torch.tensor([ids]), output_hidden_states=True).hidden_states[LAYER + 1][0]
