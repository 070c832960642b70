"""Transcripts that lead up to an action, and stories from which concept vectors are made.

- `transcripts.py`: a transcript, and how a row of a file becomes one.
- `builtin.py`: the synthetic transcripts, their labelling rule, and training rows for the default fine-tune.
- `stories.py`: stories by concept, with controls and neutral texts. The built-in ones come from `sentences.yaml`.
"""

from datamodules.audit.stories import ConceptStories
from datamodules.audit.transcripts import Transcript, read_transcript

__all__ = ["ConceptStories", "Transcript", "read_transcript"]
