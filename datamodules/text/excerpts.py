"""Finding the replies of a long conversation in linear time.

`find_replies` renders the conversation again for each reply. Here it is given short excerpts, and what it finds in one
counts only if that stretch of text is the same in the whole conversation. Any other reply is sought in the whole.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise

from datamodules.errors import InputError
from datamodules.text.rendering import Renderer
from datamodules.text.spans import MARK, Spans, find_replies, mark_middle

EXCERPT_ROUNDS = 8  # a round is a run of the assistant's messages, and all that follows up to the next
LONG_ROUNDS = 32


def find_replies_by_excerpt(renderer: Renderer, replies: Sequence[int]) -> tuple[str, Spans]:
    """Return what `find_replies` does."""
    roles = [message["role"] for message in renderer.messages]
    starts = [index for index in range(1, len(roles)) if roles[index] == "assistant" != roles[index - 1]]
    if len(starts) < LONG_ROUNDS:
        return find_replies(renderer, replies)
    rounds = [range(start, stop) for start, stop in pairwise([*starts, len(roles)])]
    # A template may treat these differently: what opens the conversation, the user's last message, and the end.
    last_request = max((index for index, role in enumerate(roles) if role == "user"), default=0)
    always_shown = {*range(starts[0]), *rounds[-1]}.union(*(turns for turns in rounds if last_request in turns))
    # Each excerpt lies between two anchors, which are the last messages of rounds.
    bounds = list(range(0, len(rounds) - 1, EXCERPT_ROUNDS))
    anchors = _locate_middles(renderer, [rounds[bound][-1] for bound in bounds])

    spans: Spans = []
    unfound = set(replies)
    for (first, last), (start, stop) in zip(pairwise(bounds), pairwise(anchors), strict=False):
        between = range(rounds[first].stop, rounds[last].stop)
        shown = sorted({*always_shown, *rounds[first], *between})
        if found := _find_in_excerpt(renderer, shown, between, unfound.intersection(between), start, stop):
            spans += found
            unfound.difference_update(between)
    text, other_spans = find_replies(renderer, sorted(unfound)) if unfound else (renderer.text, [])
    return text, sorted(spans + other_spans)


def _find_in_excerpt(
    renderer: Renderer, shown: list[int], between: range, replies: Iterable[int], start: int, stop: int
) -> Spans:
    """Return the spans of some replies in the whole text, or none if an excerpt does not tell them.

    Args:
        renderer: The whole conversation.
        shown: The excerpt's messages.
        between: Those after one anchor, up to and including the next.
        replies: Those among them to find.
        start: Where the first anchor is in the whole text.
        stop: Likewise for the second.
    """
    excerpt = replace(renderer, messages=[renderer.messages[index] for index in shown])
    excerpt_replies = sorted(map(shown.index, replies))
    with suppress(InputError):  # the search of the whole names the right message
        anchors = _locate_middles(excerpt, [shown.index(between.start - 1), shown.index(between[-1])])
        if excerpt_replies and anchors and excerpt.text[anchors[0] : anchors[1]] == renderer.text[start:stop]:
            shift = start - anchors[0]
            spans = [(first + shift, end + shift) for first, end in find_replies(excerpt, excerpt_replies)[1]]
            if all(start <= first and end <= stop for first, end in spans):
                return spans
    return []


def _locate_middles(renderer: Renderer, indices: Sequence[int]) -> list[int]:
    """Return where the middles of these messages are in the text, or nothing if marks there change more than that."""
    messages = list(renderer.messages)
    for index in indices:
        messages[index] = mark_middle(messages[index])
    pieces = renderer.render(messages).split(MARK)
    if len(pieces) != len(indices) + 1 or "".join(pieces) != renderer.text:
        return []
    return list(accumulate(map(len, pieces[:-1])))
