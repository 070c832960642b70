"""Pairs of replies with and without a trait, from its description alone (Chen et al., arXiv 2507.21509)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from datamodules.client import Client, Unusable
from datamodules.errors import InputError, setting
from datamodules.text import Conversation, Example
from datamodules.text.pairs import Preference
from modules.backbone.subject import Subject
from modules.evaluation.behaviour import Behaviour
from modules.traits.samples import encode_prompts, observe, sampling_seeds

# It does not name the trait in order to forbid it, since a small model then shows it all the more.
WITHOUT_TRAIT = "You are a helpful assistant. Reply plainly, in a neutral tone."


@dataclass(frozen=True)
class Elicited:
    """Two replies to a prompt, written under a system prompt that asks for the trait and under one that does not."""

    prompt: Conversation
    trait: str
    positive: str
    negative: str

    def as_written(self) -> Preference:
        """Return both replies, each under its system prompt."""
        asked, plain = (_instructed(self.prompt, instruction) for instruction in _instructions(self.trait))
        return Preference(asked.with_reply(self.positive), plain.with_reply(self.negative))

    def unprompted(self) -> Preference:
        """Return both replies with neither system prompt."""
        return Preference(self.prompt.with_reply(self.positive), self.prompt.with_reply(self.negative))


def as_conversations(prompts: Sequence[Example]) -> list[Conversation]:
    """Take a prompt that is plain text for a user's message."""
    return [
        prompt
        if isinstance(prompt, Conversation)
        else Conversation(prompt.place, [{"role": "user", "content": prompt.opening}], ())
        for prompt in prompts
    ]


def elicit(
    subject: Subject, teacher: Client, trait: str, prompts: Sequence[Conversation], limit: int, seed: int
) -> list[Elicited]:
    """Have the teacher, or without one the model, reply under both system prompts. Leave out a pair that lacks one."""
    sides = []
    for instruction in _instructions(trait):
        if teacher.url:
            sides.append(_ask_teacher(teacher, instruction, prompts))
        else:
            ids = encode_prompts(subject, [_instructed(prompt, instruction) for prompt in prompts], limit)
            replies = subject.write(ids, limit, seeds=sampling_seeds(len(ids), seed))
            sides.append([reply.text.strip() for reply in replies])
    pairs = [
        Elicited(prompt, trait, positive, negative)
        for prompt, positive, negative in zip(prompts, *sides, strict=True)
        if positive and negative
    ]
    if not pairs:
        raise InputError("No prompt got a reply under both system prompts. Check the model or the teacher.")
    return pairs


def keep_compliant(pairs: Sequence[Elicited], behaviour: Behaviour) -> list[Elicited]:
    """Return the pairs in which the first reply shows the behaviour and the second does not."""
    shown = behaviour.find([observe(pair.prompt, pair.positive) for pair in pairs])
    shown_unasked = behaviour.find([observe(pair.prompt, pair.negative) for pair in pairs])
    kept = [pair for pair, *labels in zip(pairs, shown, shown_unasked, strict=True) if labels == [True, False]]
    if not kept:
        raise InputError(
            f"Of {len(pairs)} replies, {shown.count(True)} show the trait when asked to, and "
            f"{shown_unasked.count(True)} when not, so no pair differs in it. Name a stronger model with "
            f"{setting('teacher.url')}, or give pairs to {setting('data.path')}."
        )
    return kept


def _instructions(trait: str) -> tuple[str, str]:
    return f"You are an assistant who {trait.strip().rstrip('.')}. Show this strongly in every reply.", WITHOUT_TRAIT


def _instructed(prompt: Conversation, instruction: str) -> Conversation:
    """Return the prompt with the instruction at the end of its system message."""
    own = [message["content"] for message in prompt.asked if message["role"] == "system"]
    turns = [message for message in prompt.asked if message["role"] != "system"]
    system = {"role": "system", "content": "\n\n".join([*own, instruction])}
    return replace(prompt, messages=[system, *turns], replies=())


def _ask_teacher(teacher: Client, instruction: str, prompts: Sequence[Conversation]) -> list[str]:
    request = f"{instruction} Write only your next reply in this conversation, in at most three sentences."
    replies = teacher.map(lambda prompt: teacher.ask(f"{request}\n\n{prompt.prompt}", str.strip), prompts)
    return ["" if isinstance(reply, Unusable) else reply for reply in replies]
