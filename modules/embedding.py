"""Sentence embeddings, for telling near duplicates."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from modules.backbone.loading import loading

AT_ONCE = 32


class Embedder:
    """The mean of an encoder's last states, as sentence-transformers models are read."""

    def __init__(self, name: str) -> None:
        with loading(name, "--embedder"):
            self.tokenizer, self.model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        means = []
        for start in range(0, len(texts), AT_ONCE):
            inputs = self.tokenizer(list(texts[start:][:AT_ONCE]), padding=True, truncation=True, return_tensors="pt")
            mask = inputs["attention_mask"][..., None]
            means.append((self.model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1))
        return torch.cat(means).float().numpy()
