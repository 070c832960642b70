"""A tuned model and the one that it began as."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from datamodules.errors import InputError, setting
from datamodules.text import Example
from datamodules.text.encoding import Encoded
from modules.backbone.saving import load_merged, load_unadapted
from modules.backbone.subject import Subject
from modules.diffing.weights import measure_weight_change
from modules.evaluation.likelihood import encode_texts


class ModelPair:
    """A tuned model and its base.

    Args:
        tuned: The model.
        other: The base. Without one it is `tuned` with its adapter off, and the weights are loaded once.
    """

    def __init__(self, tuned: Subject, other: Subject | None) -> None:
        self.tuned = tuned
        self._other = other
        self.base_name = other.name if other else tuned.source.base
        if other and _shape(other) != _shape(tuned):
            raise InputError(
                f"{tuned.name} and {other.name} differ in depth or width, so their states cannot be compared. "
                f"Give {setting('base')} the model that was tuned."
            )

    @contextmanager
    def base(self) -> Iterator[Subject]:
        """Yield the base model. Inside the context, `tuned` may be that too."""
        if self._other:
            self._other.configure_model()
            yield self._other
            return
        self.tuned.configure_model()
        with self.tuned.backbone.adapter(on=False):
            yield self.tuned

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        """Tokenise texts as the tuned model does. The base reads the same ids, so it must have the same tokens."""
        texts = encode_texts(self.tuned, examples)
        if self._other:
            ids = sorted({int(token) for text in texts for token in text.ids})
            tokenizers = (subject.chat.tokenizer for subject in (self.tuned, self._other))
            tuned_tokens, base_tokens = (tokenizer.convert_ids_to_tokens(ids) for tokenizer in tokenizers)
            if tuned_tokens != base_tokens:
                raise InputError(
                    f"{self.tuned.name} and {self.base_name} have different tokens. Check {setting('base')}."
                )
        return texts

    def weight_change(self) -> dict[str, float]:
        """Return the size of the weights' change. It loads both models on the host, in float32."""
        base = load_merged(self._other.source) if self._other else load_unadapted(self.tuned.source)
        return measure_weight_change(load_merged(self.tuned.source), base)


def _shape(subject: Subject) -> tuple[int, int]:
    return subject.source.depth, subject.source.config.get_text_config().hidden_size
