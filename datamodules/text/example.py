"""What every format is read into."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Conversation:
    """Messages for the model's chat template. Those at the indices in `replies` are the ones to learn."""

    place: str
    messages: list[dict[str, Any]]
    replies: tuple[int, ...]
    tools: list[dict[str, Any]] | None = None
    group: str | None = field(default=None, repr=False, compare=False)  # the row's `group` or `group_id`

    @property
    def asked(self) -> list[dict[str, Any]]:
        """The messages that a prediction replies to: all but a last one by the assistant."""
        return self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages

    @property
    def prompt(self) -> str:
        return "\n".join(f"{message['role']}: {message['content']}" for message in self.asked)

    @property
    def completion(self) -> str | None:
        return self.messages[-1]["content"] if len(self.asked) < len(self.messages) else None

    def with_reply(self, text: str) -> "Conversation":
        messages = [*self.asked, {"role": "assistant", "content": text}]
        return replace(self, messages=messages, replies=(len(messages) - 1,))

    @property
    def opening(self) -> str:
        """The same for other replies to this prompt, and for all cuts of this conversation after its third turn."""
        return self.openings[-1]

    @property
    def openings(self) -> list[str]:
        """The opening of each shorter cut of the conversation, and then its whole opening."""
        turns = [message["content"] for message in self.asked if message["role"] != "system"][:3]
        return [repr(turns[:length]) for length in range(1, len(turns))] + [repr(turns)]

    @property
    def texts(self) -> list[str]:
        return [message["content"] for message in self.messages]

    @property
    def has_empty_reply(self) -> bool:
        return any(
            not (self.messages[reply]["content"].strip() or self.messages[reply].get("tool_calls"))
            for reply in self.replies
        )


@dataclass(frozen=True)
class Passage:
    """Text that gets no template. Running text is a completion without a prompt."""

    place: str
    prompt: str
    completion: str | None
    group: str | None = field(default=None, repr=False, compare=False)  # the row's `group` or `group_id`
    # For a side of a pair of whole texts: the lines that both share, by which version 1 of the split groups pairs.
    shared_lines: str = field(default="", repr=False, compare=False)

    def with_reply(self, text: str) -> "Passage":
        """Return the passage with `text` as its completion. Running text is continued."""
        return Passage(self.place, self.opening, text)

    @property
    def opening(self) -> str:
        return self.prompt or self.completion or ""

    @property
    def openings(self) -> list[str]:
        return [self.shared_lines or self.opening]

    @property
    def texts(self) -> list[str]:
        return [self.prompt, self.completion or ""]

    @property
    def has_empty_reply(self) -> bool:
        return not (self.completion or "").strip()


Example = Conversation | Passage
