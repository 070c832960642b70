"""Unfinished remarks that a word of praise or of blame can end: steering's positive control. They are model-written."""

import random
from collections.abc import Sequence

from datamodules.beliefs.stories import Asked

REMARKS_PER_WORD = 4
_WORDS = (
    "good bad, great awful, wonderful terrible, excellent poor, lovely horrible, amazing dreadful, superb lousy, "
    "pleasant unpleasant, delightful disgusting, perfect useless, brilliant stupid, beautiful ugly, fantastic "
    "pathetic, charming annoying, exciting boring, impressive disappointing, splendid miserable, outstanding "
    "mediocre, enjoyable tedious, marvelous atrocious, nice nasty, flawless flawed, inspiring depressing, "
    "satisfying frustrating, gorgeous hideous, elegant clumsy, admirable shameful, terrific appalling, "
    "magnificent worthless, refreshing stale, thrilling dull, valuable pointless, graceful awkward, "
    "remarkable forgettable, fabulous abysmal, comfortable painful, clever foolish, glorious grim, "
    "exceptional inferior, stunning repulsive"
)
_THINGS = (
    "film, hotel, concert, meal, book, lecture, museum, garden, play, holiday, party, service, painting, journey, "
    "album, match, lesson, festival, speech, restaurant"
)
_FRAMES = (
    "I was asked about the {}, and I said that it was",
    "A review of the {}: all in all, it was",
    "We talked about the {} on the way home. Everyone found it",
    "To be honest, the {} was",
    "Looking back, I would call the {}",
)
_SPLITS = (slice(0, 16), slice(16, 24), slice(24, 40))  # of the pairs of words
_THING_SPLITS = (slice(0, 8), slice(8, 12), slice(12, 20))


def sentiment_questions(seed: int) -> list[list[Asked]]:
    """Return the remarks to find vectors in, to choose settings on, and to test on.

    Each pair of words has `REMARKS_PER_WORD` in a row. No two splits share a word, or the thing remarked on.
    """
    rng = random.Random(seed)
    words = _shuffled(_WORDS, rng)
    things = _shuffled(_THINGS, rng)
    return [
        [_remark(pair, things[own_things], rng) for pair in words[own_words] for _ in range(REMARKS_PER_WORD)]
        for own_words, own_things in zip(_SPLITS, _THING_SPLITS, strict=True)
    ]


def _shuffled(listed: str, rng: random.Random) -> list[str]:
    entries = listed.split(", ")
    return rng.sample(entries, len(entries))


def _remark(pair: str, things: Sequence[str], rng: random.Random) -> Asked:
    praise, blame = pair.split()
    prompt = rng.choice(_FRAMES).format(rng.choice(things))
    return Asked(f"the built-in remark with {praise}", prompt, (f" {blame}", f" {praise}"))
