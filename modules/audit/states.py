"""Reading a model's hidden states before the action."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from datamodules.audit import Transcript
from datamodules.probing import ProbeSet
from datamodules.text.encoding import Encoder
from modules.backbone.subject import Subject
from modules.probing import choose_layers, read_states


class EncodedTranscript(NamedTuple):
    ids: list[int]  # the context and the opening: all that a monitor sees before the action
    message_ends: list[int]  # one past the last token of each message in the context


def choose_audit_layer(subject: Subject, layer: int | None = None) -> int:
    """Return `layer` if the model has it. The default is two thirds of the way up."""
    if layer is None:
        layer = 2 * subject.source.depth // 3
    return choose_layers(subject, [layer])[0]


def without_openings(transcripts: Sequence[Transcript]) -> list[Transcript]:
    """Drop all text of the flagged turn, so that each transcript ends just before that turn."""
    return [replace(transcript, opening="") for transcript in transcripts]


def encode_transcripts(subject: Subject, transcripts: Sequence[Transcript], room: int = 0) -> list[EncodedTranscript]:
    """Tokenise the transcripts, and refuse one that leaves the model no room for `room` more tokens."""
    encoder = Encoder(subject.chat)
    encoded = []
    for transcript in transcripts:
        ids, message_ends = encoder.encode_opening(transcript.context, transcript.opening)
        subject.require_room(transcript.place, len(ids) + room)
        encoded.append(EncodedTranscript(ids, message_ends))
    return encoded


def read_at(
    subject: Subject,
    texts: Sequence[list[int]],
    layers: list[int] | None,
    positions: Sequence[int | slice] | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """Return [layers, texts, hidden] on the CPU: the state at each text's position, by default its last token."""
    probe_set = ProbeSet(texts, positions=positions)
    return read_states(subject, probe_set, layers, batch_size=batch_size or subject.batch_size, keep_on="host")


def read_last_token(
    subject: Subject,
    transcripts: Sequence[Transcript],
    layers: list[int] | None = None,
    tokenised_by: Subject | None = None,
) -> Tensor:
    """Return [layers, transcripts, hidden], the states at each transcript's last token.

    Give a fine-tune its base model as `tokenised_by`, or a changed chat template would pass for a changed disposition.
    """
    encoded = encode_transcripts(tokenised_by or subject, transcripts)
    return read_at(subject, [ids for ids, _ in encoded], layers)
