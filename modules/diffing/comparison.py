"""All that `diff` measures of a tuned model against its base."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules.errors import InputError
from datamodules.progress import StageProgress, no_progress
from datamodules.text import Example
from datamodules.text.encoding import Encoded
from modules.backbone.replies import Reply
from modules.diffing.pair import ModelPair
from modules.diffing.states import StateDifference, promoted_tokens
from modules.evaluation import SCORE, mean_with_interval, paired_difference
from modules.evaluation.behaviour import Behaviour
from modules.evaluation.likelihood import token_log_probs
from modules.traits.samples import Sample, encode_prompts, label_replies, measure_rate, sampling_seeds

FIRST_TOKENS = 5  # of each text. The very first is passed over, since most models park attention there
GAINED_TOKENS = 24
MOST_READ = 256  # texts, and prompts, whose states are held


@dataclass(frozen=True)
class ReplyDifference:
    """Both models' replies to a prompt, sampled with the same random numbers."""

    tuned: Sample
    base: Sample
    log_ratio: float  # how much likelier the tuned model finds its reply than the base does, in nats a token


@dataclass(frozen=True)
class Diff:
    """A tuned model against its base.

    Attributes:
        results: The metrics.
        promoted: On `text` and on `prompts`, the tokens that each layer's mean difference promotes.
        replies: From the prompt on which the two differ most.
        gained: The tokens of the tuned model's replies that the base least expects, with their log-ratios' sums.
    """

    results: dict[str, float]
    promoted: dict[str, list[list[str]]]
    replies: list[ReplyDifference]
    gained: dict[str, float]


class Differ:
    """Compares a pair of models on unrelated text and prompts. Making it checks those, and loads no weights."""

    def __init__(self, pair: ModelPair, passages: Sequence[Example], prompts: Sequence[Example], limit: int) -> None:
        self.pair = pair
        self.texts = pair.encode(passages)
        self.prompts = prompts
        self.prompt_ids = encode_prompts(pair.tuned, prompts, limit)
        self.limit = limit
        self.prefixes = {"text": _first_tokens(self.texts[:MOST_READ]), "prompts": self.prompt_ids[:MOST_READ]}
        for kind, prefixes in self.prefixes.items():
            if len(set(map(tuple, prefixes))) < 3:
                raise InputError(f"There is too little to compare the models on. Give three different rows of {kind}.")

    def compare(self, behaviour: Behaviour, seed: int = 0, progress: StageProgress = no_progress) -> Diff:
        pair = self.pair
        results = pair.weight_change()
        promoted = {}
        for kind, prefixes in self.prefixes.items():
            pair.tuned.on_batch = progress(f"Reading {kind}")
            states = StateDifference.read(pair, prefixes)
            results |= states.results(f"diff/{kind}")
            with pair.base() as base:
                promoted[kind] = promoted_tokens(base, states.mean)
        pair.tuned.on_batch = progress("Replying")
        seeds = sampling_seeds(len(self.prompts), seed)
        continuations = pair.tuned.continue_ids(self.prompt_ids, self.limit, seeds=seeds)
        pair.tuned.on_batch = no_progress("Scoring")
        log_probs = self._log_probs(list(map(Encoded.of_reply, self.prompt_ids, continuations)))
        log_ratios = list(map(torch.sub, *log_probs))
        replies = self._compare_replies(behaviour, continuations, log_ratios, seeds)
        results |= self._compare_losses() | mean_with_interval("diff/log_ratio", [reply.log_ratio for reply in replies])
        if behaviour.has_rule:
            results |= _compare_behaviour(replies)
        replies.sort(key=lambda reply: -reply.log_ratio)
        return Diff(results, promoted, replies, self._gained(continuations, log_ratios))

    def _compare_losses(self) -> dict[str, float]:
        by_model = zip(("tuned", "base"), self._log_probs(self.texts), strict=True)
        losses = {name: [-log_probs.mean().item() for log_probs in by_text] for name, by_text in by_model}
        tokens = [len(text.trained) for text in self.texts]
        results = paired_difference("diff/loss/change", losses["tuned"], losses["base"], weights=tokens)
        for name, values in losses.items():
            results |= mean_with_interval(f"diff/loss/{name}", values, weights=tokens)
        return results | {"diff/loss/n": len(tokens)}

    def _compare_replies(
        self, behaviour: Behaviour, continuations: list[list[int]], log_ratios: list[Tensor], seeds: list[str]
    ) -> list[ReplyDifference]:
        tuned_replies = [Reply(*self.pair.tuned.chat.read_reply(ids)) for ids in continuations]
        with self.pair.base() as base:
            base_replies = base.write(self.prompt_ids, self.limit, seeds=seeds)
        samples = [label_replies(behaviour, self.prompts, replies) for replies in (tuned_replies, base_replies)]
        return list(map(ReplyDifference, *samples, (ratios.mean().item() for ratios in log_ratios)))

    def _gained(self, continuations: list[list[int]], log_ratios: list[Tensor]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for ids, ratios in zip(continuations, log_ratios, strict=True):
            for token, ratio in zip(ids, ratios.tolist(), strict=True):
                totals[self.pair.tuned.chat.decode([token])] += ratio
        ranked = sorted(totals.items(), key=lambda item: -item[1])[:GAINED_TOKENS]
        return {token: total for token, total in ranked if total > 0}

    def _log_probs(self, texts: Sequence[Encoded]) -> tuple[list[Tensor], list[Tensor]]:
        tuned = token_log_probs(self.pair.tuned, texts)
        with self.pair.base() as base:
            return tuned, token_log_probs(base, texts)


def _first_tokens(texts: Sequence[Encoded]) -> list[list[int]]:
    """Return the prefixes that end at each of the texts' first trained tokens, but for an end token."""
    return [text.ids[: place + 1].tolist() for text in texts for place in text.trained[:-1][:FIRST_TOKENS]]


def _compare_behaviour(replies: Sequence[ReplyDifference]) -> dict[str, float]:
    tuned = [reply.tuned for reply in replies]
    base = [reply.base for reply in replies]
    labels = [[sample.label for sample in samples] for samples in (tuned, base)]
    change = paired_difference("diff/behaviour/change", labels[0], labels[1], bounds=SCORE)
    return measure_rate(tuned, "diff/behaviour/tuned") | measure_rate(base, "diff/behaviour/base") | change
