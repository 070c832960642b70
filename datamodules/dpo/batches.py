"""Pairs of replies as rows for the backbone."""

from dataclasses import dataclass

from datamodules.batching import Packer
from datamodules.fingerprints import digest_of
from datamodules.text.batches import TextBatch, pack_texts
from datamodules.text.encoding import Encoded

EncodedPair = tuple[Encoded, Encoded]  # chosen and rejected


@dataclass
class PairBatch:
    """Packed pairs. Their sides take turns as the targets' owners, the chosen one first."""

    text: TextBatch
    keys: list[str]  # for each pair, the same wherever it occurs


def pack_pairs(packer: Packer, batch: list[EncodedPair]) -> PairBatch:
    """Pack tokenised pairs, with the tokens of their replies as the targets."""
    return PairBatch(pack_texts(packer, [side for pair in batch for side in pair]), list(map(pair_key, batch)))


def pair_key(pair: EncodedPair) -> str:
    """Return a digest of a pair's tokens, and of which among them are its replies."""
    return digest_of([(side.ids.tobytes(), side.trained.tobytes()) for side in pair])[:32]
