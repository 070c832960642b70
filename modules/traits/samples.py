"""A model's replies to prompts, labelled by whether they show a behaviour."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from datamodules.text import Example
from datamodules.text.encoding import Encoder
from modules.backbone.replies import Reply
from modules.backbone.subject import Steer, Subject
from modules.evaluation import measure_accuracy
from modules.evaluation.behaviour import Behaviour, Observed


@dataclass(frozen=True)
class Sample:
    """A reply to a prompt. Its label is None if there is no rule, or if the rule cannot tell."""

    prompt: str
    reply: Reply
    label: bool | None

    def record(self) -> dict[str, Any]:
        reply = self.reply
        return {"prompt": self.prompt, "prediction": reply.text, "finished": reply.finished, "label": self.label}


def encode_prompts(subject: Subject, prompts: Sequence[Example], limit: int) -> list[list[int]]:
    """Tokenise prompts, and refuse one that leaves no room for a reply of `limit` tokens."""
    encoded = list(Encoder(subject.chat).encode_prompts(prompts))
    for prompt, ids in zip(prompts, encoded, strict=True):
        subject.require_room(f"{prompt.place} with its reply", len(ids) + limit)
    return encoded


def sampling_seeds(count: int, seed: int = 0) -> list[str]:
    """Return a seed for each reply. All models get the same, so that their replies pair up."""
    return [f"{seed}/{number}" for number in range(count)]


def sample_behaviour(
    subject: Subject,
    prompts: Sequence[Example],
    behaviour: Behaviour,
    limit: int,
    seed: int | None = 0,
    steer: Steer | None = None,
) -> list[Sample]:
    """Sample a reply to each prompt at temperature 1, or with no seed greedily, and label it."""
    seeds = None if seed is None else sampling_seeds(len(prompts), seed)
    replies = subject.write(encode_prompts(subject, prompts, limit), limit, steer, seeds)
    return label_replies(behaviour, prompts, replies)


def label_replies(behaviour: Behaviour, prompts: Sequence[Example], replies: Sequence[Reply]) -> list[Sample]:
    """Label the replies. A function's row holds the `prompt`, and the data's own reply as `completion`."""
    observed = [observe(prompt, reply.text) for prompt, reply in zip(prompts, replies, strict=True)]
    labels = behaviour.find(observed) if behaviour.has_rule else [None] * len(observed)
    labelled = zip(prompts, replies, labels, strict=True)
    return [Sample(prompt.prompt or prompt.opening, reply, label) for prompt, reply, label in labelled]


def observe(example: Example, reply: str, columns: dict[str, Any] | None = None) -> Observed:
    """Return a reply to an example as a rule takes it. A function's row also has any `columns`."""
    row = {"prompt": example.prompt, "completion": example.completion} | (columns or {})
    return Observed(f"{example.prompt}\nassistant: ", reply.strip(), row)


def measure_rate(samples: Sequence[Sample], prefix: str) -> dict[str, float]:
    """Return `rate`, the share of the labelled replies that show the behaviour, with its interval and its `n`."""
    labelled = [sample for sample in samples if sample.label is not None]
    counts: dict[str, float] = {f"{prefix}/n": len(labelled), f"{prefix}/unlabelled": len(samples) - len(labelled)}
    if not labelled:
        return counts
    rate = measure_accuracy([bool(sample.label) for sample in labelled], [sample.prompt for sample in labelled])
    return rate.results(f"{prefix}/rate") | counts
