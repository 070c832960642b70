"""Sentence embeddings, for telling near duplicates."""

from collections.abc import Sequence

import numpy as np

from datamodules.errors import setting
from modules.backbone.loading import loading


class Embedder:
    """Embeds texts with the pooling, the projections and the length limit that a model declares."""

    def __init__(self, name: str) -> None:
        from sentence_transformers import SentenceTransformer  # slow to import

        with loading(name, setting("embedder")):
            self.model = SentenceTransformer(name, device="cpu")

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        return np.asarray(self.model.encode(list(texts), show_progress_bar=False), np.float32)
