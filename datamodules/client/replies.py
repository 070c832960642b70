"""A server's reply, and the faults that make one unusable whatever was asked."""

import json
from dataclasses import dataclass

# By `finish_reason`. Servers have many names for a proper end, so the faults are listed instead.
_FAULTS = {
    "length": "cut_off",
    "content_filter": "filtered",
    "abort": "aborted",
    "error": "aborted",
    "insufficient_system_resource": "aborted",
}


class Unusable(Exception):
    """A reply that cannot be used. The message is a short reason, under which it is counted."""


@dataclass(frozen=True)
class Reply:
    text: str
    fault: str | None = None

    @classmethod
    def from_body(cls, body: bytes) -> "Reply":
        """Read a chat completion. Raises ValueError if the body is none."""
        try:
            [choice] = json.loads(body)["choices"]
            message = choice["message"]
            content = message.get("content") or ""
            if isinstance(content, list):  # parts of other types hold reasoning, or images
                content = "".join(part["text"] for part in content if part.get("type", "text") == "text")
            fault = "refused" if message.get("refusal") else _FAULTS.get(choice.get("finish_reason"))
            return cls(content.encode(errors="replace").decode(), fault)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError("not a chat completion") from error

    def answer(self) -> str:
        """The text after any thought. Raises `Unusable` if there is none, or if the reply did not end properly."""
        text = self.text.rpartition("</think>")[2].strip()
        if self.fault:
            raise Unusable(self.fault)
        if not text or text.startswith("<think>"):
            raise Unusable("empty")
        return text
