"""Teachers and judges: any OpenAI-compatible server, behind a cache on disk."""

from datamodules.client.client import Client
from datamodules.client.replies import Unusable
from datamodules.client.verdicts import read_score, read_yes

__all__ = ["Client", "Unusable", "read_score", "read_yes"]
