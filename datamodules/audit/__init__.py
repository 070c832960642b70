"""Transcripts that lead up to an action, and stories from which concept vectors are made."""

from datamodules.audit.stories import ConceptStories
from datamodules.audit.transcripts import Transcript, read_transcript

__all__ = ["ConceptStories", "Transcript", "read_transcript"]
