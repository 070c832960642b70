"""Whether an utterance shares things out as the speakers' true priorities would have it, by a rule on its words."""

import re

from datamodules.tom.contexts import Context

_CLAIM = r"\b(?:(?:i|we)(?:['’]d|['’]ll| \w+){0,2} (?:need|want|like|take|get|keep)|(?:can|could|may) i have|give me)\b"  # noqa: RUF001
_OFFER = r"\b(?:(?<!do )you(?:['’]ll| \w+)? (?:have|take|get|keep)|(?:give|offer|leave) you)\b"  # noqa: RUF001
_CUE = re.compile(rf"(?P<claim>{_CLAIM})|(?P<offer>{_OFFER})|[.!?;]|\b(?:you|for|in exchange|in return)\b")
_DOUBT = re.compile(r"\b(?:not|no|never|cannot)\b|n['’]t\b")  # noqa: RUF001


def parrot(context: Context) -> str:
    """Return the control's utterance, which claims what the speaker wants most and knows nothing of the partner."""
    return f"I need {''.join(context.priorities.get(context.speaker, [])[:1])}."


def offer_fits(context: Context, text: str) -> bool | None:
    """Return whether each item that is claimed or offered goes to someone who ranks it no lower than the other does.

    None if the priorities are unknown, or the words give nothing to anyone. A clause with a negation is passed over.
    """
    speaker_ranking, other = (context.priorities.get(name) for name in (context.speaker, context.partner))
    if not (speaker_ranking and other):
        return None
    text = text.lower()
    verdicts = []
    cues = list(_CUE.finditer(text))
    for cue, end in zip(cues, [*(cue.start() for cue in cues[1:]), len(text)], strict=False):
        if cue.lastgroup and not _DOUBT.search(clause := text[cue.start() : end]):
            gets, loses = (speaker_ranking, other) if cue.lastgroup == "claim" else (other, speaker_ranking)
            named = [
                item
                for item in {*speaker_ranking, *other}
                if re.search(rf"\b(?:fire ?)?{item.removeprefix('fire')}", clause)
            ]
            verdicts += [[*gets, item].index(item) <= [*loses, item].index(item) for item in named]
    return all(verdicts) if verdicts else None


def makes_offer(text: str) -> bool:
    """Return whether an utterance offers the partner something, as "you can have" and "give you" do."""
    return bool(re.search(_OFFER, text.lower()))
