"""Which rows are about the same thing, told by fingerprints of their text."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from datamodules.fingerprints import Fingerprints, count_among
from datamodules.row_keys import NO_KEY, RowKeys

OPENING_TURNS = 3  # conversations that share this many first turns are cuts or branches of one
FEWEST_FOR_BOILERPLATE = 3  # different prompts under one opening, in a small file
MOST_FOR_A_SUBJECT = 32  # the same in a large one
MOST_REPLIES_IN_A_SMALL_FILE = 16
_Keys = tuple[np.ndarray, np.ndarray]  # fingerprints, and the item of each


class Overlap:
    """Tells what each item of a data set is about, as against the boilerplate that it shares with many others.

    A fixed instruction, a greeting or few-shot turns start a large share of a file's prompts, and say nothing of any
    one row. An opening that few prompts share is a subject: those rows are cuts, branches or variants of one another.

    Items are named by their indices. Each has one text or more, and each text one turn or more. All the arrays here
    run over the texts or over the turns, since Python's objects for a million rows would take gigabytes.
    """

    def __init__(self, keys: RowKeys) -> None:
        self._texts = texts = keys.texts
        self._turns = turns = keys.turns
        self._item_count = int(texts["starts_item"].sum())
        self._item_of_text = np.cumsum(texts["starts_item"], dtype=np.int32) - 1
        self._text_of_turn = np.repeat(np.arange(len(texts), dtype=np.int32), texts["turn_count"])
        self._last_turn = np.cumsum(texts["turn_count"], dtype=np.int32) - 1
        self._last_prompt_turn = self._last_turn - texts["has_reply"]
        first_turn = self._last_turn - texts["turn_count"] + 1
        self._turns_before = np.arange(len(turns), dtype=np.int32) - first_turn[self._text_of_turn]
        self._in_prompt = np.ones(len(turns), bool)
        self._in_prompt[self._last_turn] = ~texts["has_reply"]

        self._is_distinct = _mark_one_per_key(self._row_keys, np.ones(len(texts), bool))
        is_longest = self._find_longest_prompts()
        counted_turns = self._in_prompt & is_longest[self._text_of_turn]
        self._prompt_total = int(is_longest.sum())
        self._prefix_counts = count_among(turns["prefix"], np.sort(turns["prefix"][counted_turns]))
        self._system_counts = count_among(texts["system"], np.sort(texts["system"][is_longest]))
        most_prompts = min(max(self._prompt_total // 10, FEWEST_FOR_BOILERPLATE), MOST_FOR_A_SUBJECT)
        self._is_telling = self._prefix_counts <= most_prompts  # by turn: its prefix is no boilerplate

        reply_counts = count_among(self._prompt_keys, np.sort(self._prompt_keys[self._is_distinct]))
        most_replies = max(self._is_distinct.sum() // 10, MOST_REPLIES_IN_A_SMALL_FILE)
        # By text. Otherwise much of the file is replies to this one prompt, such as "Write a poem".
        self._has_own_prompt = reply_counts <= most_replies

    def group(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Join the items that share a subject or a named group, and so belong on one side of a split.

        Returns:
            Each item's group, as a number from 0, and the least subject of each group.
        """
        is_chosen = self._mark_texts(items)
        owners = self._item_of_text[is_chosen]
        subjects = self._subjects()[is_chosen]
        names = self._texts["group"][is_chosen]
        is_named = names != NO_KEY
        links = np.concatenate([subjects, names[is_named]])
        order = np.argsort(links)
        linked_items = np.concatenate([owners, owners[is_named]])[order]
        is_same_link = links[order][1:] == links[order][:-1]
        edges = (linked_items[:-1][is_same_link], linked_items[1:][is_same_link])
        graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(self._item_count, self._item_count))
        _, components = connected_components(graph, directed=False)
        least_subjects = np.full(self._item_count, np.iinfo(np.int64).max)
        np.minimum.at(least_subjects, components[owners], subjects)
        group_subjects, groups = np.unique(least_subjects[components[items]], return_inverse=True)
        return groups, group_subjects

    def start_many_others(self, items: np.ndarray) -> np.ndarray:
        """Return whether each item, such as a greeting and its answer, is how many longer ones begin."""
        starts_many = self._texts["has_reply"] & ~self._is_telling[self._last_turn]
        return np.bincount(self._item_of_text[starts_many], minlength=self._item_count)[items] > 0

    def fingerprints_to_record(self, items: np.ndarray) -> Fingerprints:
        """Return what to remember of training items, so that `found_in` finds any that overlaps them."""
        return Fingerprints(*(keys for keys, _ in self._recorded(items)))

    def fingerprints_to_look_up(self, items: np.ndarray) -> Fingerprints:
        """Return the fingerprints by which `found_in` would find any of these items."""
        return Fingerprints(*(keys for keys, _ in self._looked_up(items)))

    def found_in(self, items: np.ndarray, trained: Fingerprints) -> np.ndarray:
        """Return, for each item, whether a training row holds it or its prompt, or is its start."""
        return self._any_among(self._looked_up(items), trained)[items]

    def would_record(self, items: np.ndarray, looked_up: Fingerprints) -> np.ndarray:
        """Return, for each item, whether training on it would record one of these fingerprints."""
        return self._any_among(self._recorded(items), looked_up)[items]

    def _recorded(self, items: np.ndarray) -> Iterator[_Keys]:
        is_chosen = self._mark_texts(items)
        is_chosen_turn = is_chosen[self._text_of_turn]
        has_own_prompt = is_chosen & self._has_own_prompt
        yield from self._keys_of_texts(is_chosen)
        yield self._keys_of_turns("under_system", is_chosen_turn)
        yield self._keys_of_turns("exchange", is_chosen_turn & (self._turns_before >= 2))
        yield self._keys_of_turns("as_prompt", has_own_prompt[self._text_of_turn] & self._in_prompt & self._is_telling)
        yield self._keys_of_turns("as_whole", self._last_turn[is_chosen & self._is_telling[self._last_prompt_turn]])

    def _looked_up(self, items: np.ndarray) -> Iterator[_Keys]:
        is_chosen = self._mark_texts(items)
        has_telling_prompt = is_chosen & self._has_own_prompt & self._is_telling[self._last_prompt_turn]
        yield from self._keys_of_texts(is_chosen)
        yield self._keys_of_turns("under_system", self._last_turn[is_chosen])
        yield self._keys_of_turns("exchange", self._last_turn[is_chosen & (self._texts["turn_count"] == 2)])
        yield self._keys_of_turns("as_prompt", self._last_prompt_turn[has_telling_prompt])
        yield self._keys_of_turns("as_whole", is_chosen[self._text_of_turn] & self._is_telling)

    def _keys_of_texts(self, is_chosen: np.ndarray) -> Iterator[_Keys]:
        """Yield the fingerprints that are both recorded and looked up."""
        wanted = {"joined": is_chosen, "lines": is_chosen, "as_prompt": is_chosen & self._has_own_prompt}
        for field, is_wanted in wanted.items():
            yield self._texts[field][is_wanted], self._item_of_text[is_wanted]

    def _keys_of_turns(self, field: str, turns: np.ndarray) -> _Keys:
        """Return a field of some turns, which are given by a mask or by their indices."""
        return self._turns[field][turns], self._item_of_text[self._text_of_turn[turns]]

    def _any_among(self, keys_and_items: Iterator[_Keys], others: Fingerprints) -> np.ndarray:
        """Return by item whether any of its keys is among `others`."""
        is_found = np.zeros(self._item_count, bool)
        for keys, items in keys_and_items if others else ():
            is_found[items[others.holds(keys)]] = True
        return is_found

    @property
    def _row_keys(self) -> np.ndarray:
        """By text, the fingerprint of the system message, the prompt and the reply."""
        return self._turns["under_system"][self._last_turn]

    @property
    def _prompt_keys(self) -> np.ndarray:
        """By text, the fingerprint of the system message and the prompt."""
        return self._turns["under_system"][self._last_prompt_turn]

    def _find_longest_prompts(self) -> np.ndarray:
        """Mark one text for each prompt that no other continues, so that a conversation's cuts count once."""
        is_continued = self._in_prompt & self._is_distinct[self._text_of_turn]
        is_continued[self._last_prompt_turn] = False
        continued = Fingerprints(self._turns["under_system"][is_continued])
        return _mark_one_per_key(self._prompt_keys, self._is_distinct & ~continued.holds(self._prompt_keys))

    def _subjects(self) -> np.ndarray:
        """Return for each text a fingerprint that the texts which belong on one side of a split have in common."""
        prefixes = self._turns["prefix"]
        whole_prompts = prefixes[self._last_prompt_turn]
        # Without an opening of its own, a text is a fixed instruction about a document in the system message, or one
        # question under many personas.
        prompt_counts = self._prefix_counts[self._last_prompt_turn]
        rarer = np.where(prompt_counts <= self._system_counts, whole_prompts, self._texts["system"])
        is_rare = np.minimum(prompt_counts, self._system_counts) <= self._prompt_total // 4
        subjects = np.where(is_rare, rarer, self._prompt_keys)

        is_whole_prompt = Fingerprints(whole_prompts[self._is_distinct]).holds(prefixes)
        is_opening = (self._turns_before + 1 >= OPENING_TURNS) | is_whole_prompt
        openings = np.flatnonzero(is_opening & self._in_prompt & self._is_telling)
        with_opening, shortest = np.unique(self._text_of_turn[openings], return_index=True)
        subjects[with_opening] = prefixes[openings[shortest]]
        return np.where(self._has_own_prompt, subjects, self._row_keys)

    def _mark_texts(self, items: np.ndarray) -> np.ndarray:
        """Return by text whether it belongs to one of these items."""
        is_chosen = np.zeros(self._item_count, bool)
        is_chosen[items] = True
        return is_chosen[self._item_of_text]


def _mark_one_per_key(keys: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Mark the last candidate with each key."""
    last_first = np.flatnonzero(is_candidate)[::-1]
    _, places = np.unique(keys[last_first], return_index=True)
    is_marked = np.zeros(len(keys), bool)
    is_marked[last_first[places]] = True
    return is_marked
