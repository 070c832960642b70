"""Lists of messages, as OpenAI's API, TRL and ShareGPT write them."""

import json
import re
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, TypeAdapter, field_validator, model_validator

from datamodules.cells import JSON_HOOKS, plain_numbers
from datamodules.records import Record, check_cell
from datamodules.rows import Row, fold_keys, is_blank

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
CONTENT_KEYS = ("content", "value", "text", "refusal")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT_PARTS = ("reasoning", "reasoning_text", "thinking", "thought")
_MEDIA_KEYS = ("image", "image_url", "audio", "input_audio", "video", "file")
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's turns whose text is a call, as JSON
_EXCHANGES = ({"input", "output"}, {"human", "assistant"}, {"user", "assistant"})  # two turns in one object
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]""", re.IGNORECASE)  # JSON, or pandas's repr

# A limit on the length makes pydantic refuse bad Unicode.
VERBATIM = ConfigDict(str_strip_whitespace=False, coerce_numbers_to_str=True, str_max_length=2**31)


def from_json(value: Any) -> Any:
    """Parse a list or an object that a table holds as JSON in a cell."""
    try:
        return json.loads(value or "[]", **JSON_HOOKS) if isinstance(value, str) else value
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"expected a list, or JSON for one, found {value[:40]!r}") from error


def holds_messages(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and bool(_MESSAGES.match(cell)))


def _without_nulls(value: Any, keeping: str | None = None) -> Any:
    """Remove the keys that are null, at every depth but under the key `keeping`."""
    if isinstance(value, dict):
        given = {key: item for key, item in value.items() if item is not None}
        return {key: item if key == keeping else _without_nulls(item, keeping) for key, item in given.items()}
    return [_without_nulls(item, keeping) for item in value] if isinstance(value, list) else value


def _null_keys(value: Any) -> set[str]:
    if isinstance(value, dict):
        return {key for key, item in value.items() if item is None}.union(*map(_null_keys, value.values()))
    return set().union(*map(_null_keys, value)) if isinstance(value, list) else set()


def _without_padding(tools: Any) -> Any:
    """Remove the nulls with which Parquet pads each object to have the keys of all others.

    Where only defaults are null, they are meant.
    """
    return tools if _null_keys(tools) <= {"default", "const"} else _without_nulls(tools)


_Objects = Annotated[list[dict[str, Any]], BeforeValidator(from_json)]


def _as_tool_calls(cell: Any) -> list[dict[str, Any]]:
    """Rewrite one function call, or a list of them, in the form that chat templates take."""
    try:
        parsed = from_json(cell)
    except ValueError:
        parsed = None
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not calls or not all(isinstance(call, dict) and call.get("name") for call in calls):
        raise ValueError(f"expected a function call as JSON with a name and arguments, found {str(cell)[:40]!r}")
    if unknown := [key for call in calls for key in call if key not in ("name", "arguments")]:
        raise ValueError(f"a function call has a name and arguments, but this one also has {unknown[0]!r}")
    return [
        {"type": "function", "function": {"name": call["name"], "arguments": call.get("arguments") or {}}}
        for call in calls
    ]


def is_thought(part: Any) -> bool:
    """Return whether a part of a message's content is reasoning, by its type or by Gemini's flag."""
    return isinstance(part, dict) and (part.get("type") in _THOUGHT_PARTS or part.get("thought") is True)


def _text_of(part: Any) -> str:
    """Return the text of a part of a message's content. Any other part, such as an image, is refused."""
    if not isinstance(part, dict):
        raise ValueError(f"only parts of text are supported, found {str(part)[:40]!r}")
    kind = next((key for key in _MEDIA_KEYS if part.get(key)), part.get("type") or "text")
    texts = [part[key] for key in ("text", "refusal", *_THOUGHT_PARTS) if isinstance(part.get(key), str)]
    if kind not in (*_TEXT_PARTS, *_THOUGHT_PARTS) or not texts:
        description = "one without text" if kind == "text" else f"one of type {kind!r}"
        raise ValueError(f"only parts of text are supported, found {description}. Remove such rows")
    return next(filter(None, texts), "")


class Message(Record):
    model_config = VERBATIM
    part_of: ClassVar[str] = "messages"

    role: str = Field(validation_alias=AliasChoices("role", "from"))
    content: str | None = Field(default=None, validation_alias=AliasChoices(*CONTENT_KEYS))
    weight: bool = True
    train: bool = Field(default=True, validation_alias=AliasChoices("train", "training"))  # axolotl's `weight`
    name: str | None = None
    reasoning_content: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    thinking: str | None = None
    tool_calls: _Objects | None = None
    tool_call_id: str | None = None
    function_call: Any = None  # moved into `tool_calls`

    @field_validator("role")
    @classmethod
    def _known_role(cls, role: str) -> str:
        name = role.strip().lower()
        if name not in ROLES and name not in _CALL_ROLES:
            raise ValueError(f"expected system, user, assistant or tool, found {role[:40]!r}")
        return ROLES.get(name, name)

    @model_validator(mode="before")
    @classmethod
    def _join_parts(cls, given: Any) -> Any:
        """Make one text of content that comes in parts, and move the thoughts among them to the reasoning."""
        cells = fold_keys(given) if isinstance(given, dict) else {}
        present = [key for key in CONTENT_KEYS if key in cells]
        key = next((key for key in present if not is_blank(cells[key])), present[0] if present else "")
        if not isinstance(parts := cells.get(key), list):
            return given
        cells[key] = "".join(_text_of(part) for part in parts if not is_thought(part))
        if thoughts := "".join(_text_of(part) for part in parts if is_thought(part)):
            home = next((name for name in ("reasoning_content", "reasoning", "thinking") if cells.get(name)), None)
            if home is None:
                cells["reasoning_content"] = thoughts
            elif cells[home] != thoughts:
                cells[home] = f"{cells[home]}\n\n{thoughts}"
        return cells

    @property
    def is_learned(self) -> bool:
        return self.role == "assistant" and self.weight and self.train

    @model_validator(mode="after")
    def _gather_calls(self) -> "Message":
        self.tool_calls = _without_nulls(self.tool_calls, keeping="arguments")
        if self.role in _CALL_ROLES:
            self.role = "assistant"
            self.function_call = self.content or self.function_call
            self.content = None
        if self.function_call:
            calls = _as_tool_calls(self.function_call)
            given = self.tool_calls or []
            functions = [call.get("function") for call in given]
            self.tool_calls = given + [call for call in calls if call["function"] not in functions]
        self.function_call = None
        self.tool_calls = plain_numbers(self.tool_calls)
        return self

    def for_template(self) -> dict[str, Any]:
        return {"content": "", **self.model_dump(exclude={"weight", "train"}, exclude_none=True)}


def _as_message_list(cell: Any) -> Any:
    """Parse JSON, put a lone message in a list, and split each object that holds a request and its reply."""
    parsed = from_json(cell)
    items = [parsed] if isinstance(parsed, dict) else parsed
    if not isinstance(items, list):
        return items
    # Parquet pads each object with the keys of all others, as nulls: even the user's turns then have `tool_calls`.
    if all(isinstance(item, dict) and "tool_calls" in item for item in items):
        items = _without_nulls(items)
    messages = []
    for item in items:
        if isinstance(item, dict) and set(item) in _EXCHANGES:
            request, reply = sorted(item, key=lambda key: key in ("output", "assistant"))
            messages += [{"role": "user", "content": item[request]}, {"role": "assistant", "content": item[reply]}]
        else:
            messages.append(item)
    return messages


_MESSAGE_LIST: TypeAdapter[list[Message]] = TypeAdapter(Annotated[list[Message], BeforeValidator(_as_message_list)])
_TOOL_LIST: TypeAdapter[list[dict[str, Any]]] = TypeAdapter(
    Annotated[list[dict[str, Any]], BeforeValidator(_without_padding), BeforeValidator(from_json)]
)


def take_messages(row: Row, column: str) -> list[Message]:
    """Read a row's column as a list of messages, and mark the column as used."""
    return check_cell(row, column, _MESSAGE_LIST)


def take_tools(row: Row) -> list[dict[str, Any]] | None:
    """Return the row's `tools`, or else its `functions`, which OpenAI's older form lists without a wrapper."""
    if row.find(["tools"]):
        return plain_numbers(check_cell(row, "tools", _TOOL_LIST)) or None
    if row.find(["functions"]):
        functions = plain_numbers(check_cell(row, "functions", _TOOL_LIST))
        return [{"type": "function", "function": function} for function in functions] or None
    return None
