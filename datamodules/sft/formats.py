"""TRL's row formats, Alpaca's and ShareGPT's."""

import json
import re
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, field_validator

from datamodules.errors import InputError
from datamodules.records import Record, Text, check_row
from datamodules.sft.example import Conversation, Example, Passage

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "observation": "tool"},
}
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]""", re.IGNORECASE)  # JSON, or pandas's repr


def from_json(value: Any) -> Any:
    """A table holds a list as JSON in a cell."""
    try:
        return json.loads(value or "[]") if isinstance(value, str) else value
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"expected a list, or JSON for one, found {value[:40]!r}") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


Objects = Annotated[list[dict[str, Any]], BeforeValidator(_without_nulls), BeforeValidator(from_json)]


class _Verbatim(Record):
    model_config = ConfigDict(str_strip_whitespace=False, str_max_length=2**31)  # a limit makes it refuse bad Unicode


class _Message(_Verbatim):
    role: str = Field(validation_alias=AliasChoices("role", "from"))
    content: str | None = Field(None, validation_alias=AliasChoices("content", "value"))
    weight: bool = True
    name: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: Objects | None = None
    tool_call_id: str | None = None

    @field_validator("role")
    @classmethod
    def _known_role(cls, role: str) -> str:
        if role.strip().lower() not in _ROLES:
            raise ValueError(f"expected system, user, assistant or tool, found {role[:40]!r}")
        return _ROLES[role.strip().lower()]

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only parts of text are supported")
        return "".join(part["text"] for part in content)


Messages = Annotated[list[_Message], BeforeValidator(from_json)]


class _Row(_Verbatim):
    system: str = ""
    tools: Objects = Field(default_factory=list)

    def conversation(self, place: str, turns: list[_Message], first_reply: int = 0) -> Conversation:
        if not turns:
            raise InputError(f"{place}: there are no messages.")
        if silent := [n for n, turn in enumerate(turns, 1) if turn.content is None and not turn.tool_calls]:
            raise InputError(f"{place}: message {silent[0]} has no content.")
        system = [_Message(role="system", content=self.system)] if self.system and turns[0].role != "system" else []
        turns, first_reply = [*system, *turns], first_reply + len(system)
        messages = [{"content": "", **turn.model_dump(exclude={"weight"}, exclude_none=True)} for turn in turns]
        replies = [n for n, turn in enumerate(turns) if n >= first_reply and turn.role == "assistant" and turn.weight]
        return Conversation(place, messages, tuple(replies), self.tools or None)


class _Chat(_Row):
    messages: Messages = Field(validation_alias=AliasChoices("messages", "conversations"))

    def example(self, place: str) -> Example:
        return self.conversation(place, self.messages)


class _ChatPair(_Row):
    prompt: Messages
    completion: Messages = Field(default_factory=list)

    def example(self, place: str) -> Example:
        return self.conversation(place, [*self.prompt, *self.completion], first_reply=len(self.prompt))


class _Alpaca(_Row):
    instruction: Text
    input: str = ""
    output: str | None = Field(None, validation_alias=AliasChoices("output", "response"))
    context: str = ""
    history: Annotated[list[tuple[str, str]], BeforeValidator(from_json)] = Field(default_factory=list)

    def example(self, place: str) -> Example:
        request = "\n\n".join(filter(None, [self.instruction, self.input or self.context]))
        texts = [*(text for pair in self.history for text in pair), request, self.output]
        turns = [_Message(role=("user", "assistant")[n % 2], content=text) for n, text in enumerate(texts)]
        return self.conversation(place, turns[:-1] if self.output is None else turns)


class _Pair(_Verbatim):
    prompt: Text
    completion: str | None = Field(None, validation_alias=AliasChoices("completion", "response", "output"))

    def example(self, place: str) -> Example:
        return Passage(place, self.prompt, self.completion)


class _Text(_Verbatim):
    text: Text

    def example(self, place: str) -> Example:
        return Passage(place, "", self.text)


# Each format by its telling key. Sets often carry a `prompt` or a `text` beside a richer form, so the order matters.
FORMATS: dict[str, tuple[str, Any]] = {
    "messages": ("messages", _Chat),
    "sharegpt": ("conversations", _Chat),
    "alpaca": ("instruction", _Alpaca),
    "prompt_completion": ("prompt", _Pair),
    "text": ("text", _Text),
}


class _Anything(Record):
    model_config = ConfigDict(extra="allow")


def read_cells(place: str, row: Any) -> dict[str, Any]:
    """A row's values under keys in lower case, without nulls."""
    return check_row(place, row, _Anything).model_extra or {}


def read_example(place: str, row: Any, only: str | None = None) -> Example:
    """Read a row in the format named `only`, or else in the first that its keys suggest."""
    cells = read_cells(place, row)
    name = only or next((name for name, (key, _) in FORMATS.items() if cells.get(key, "") != ""), None)
    if name is None:
        if empty := [key for key, _ in FORMATS.values() if key in cells]:
            raise InputError(f"{place}: {empty[0]} is empty. Remove such rows.")
        keys = ", ".join(key for key, _ in FORMATS.values())
        raise InputError(f"{place}: expected a value for one of {keys}. The row has {', '.join(cells) or 'no keys'}.")
    schema = _ChatPair if name == "prompt_completion" and holds_messages(cells.get("prompt")) else FORMATS[name][1]
    return check_row(place, cells, schema).example(place)


def holds_messages(prompt: Any) -> bool:
    return isinstance(prompt, list) or (isinstance(prompt, str) and bool(_MESSAGES.match(prompt)))
