"""JSON Lines and JSON arrays, parsed a row at a time, so that a file need not fit in memory."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any, TextIO

from datamodules.cells import JSON_HOOKS, RepeatedKeyError
from datamodules.errors import InputError

BLOCK_CHARACTERS = 2**20
_SPACE = re.compile(r"\s*")
_LONGEST_WORD = len(r"\ud83d\ude00")  # an error this near a block's end may be only where the block was cut


def parse_json_rows(text: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each value with its place in the file. An array gives its items."""
    parser = _Parser(text, name)
    while character := parser.peek():
        if character == "[":
            yield from _array_rows(parser, name)
        else:
            yield parser.place, parser.take_value()


def _array_rows(parser: "_Parser", name: str) -> Iterator[tuple[str, Any]]:
    parser.take_mark("[")
    for number in count(1):
        if parser.peek() == "]":
            break
        if number > 1:
            parser.take_mark(",")
        yield f"{name}, row {number}", parser.take_value()
    parser.take_mark("]")


class _Parser:
    """Takes values and punctuation from a text, of which it holds a block, or one value if that is longer."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text = text
        self._name = name
        self._decoder = json.JSONDecoder(**JSON_HOOKS)
        self._block = ""
        self._offset = 0  # of the next character, in the block
        self._line = 1  # of that character
        self._line_start = 0  # the offset at which that line starts, which is negative if that was in an earlier block

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """Pass over white space, and return the next character, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._block, self._offset).end())  # type: ignore[union-attr]
            if self._offset < len(self._block) or not self._read_more():
                return self._block[self._offset : self._offset + 1]

    def take_mark(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._syntax_error(f"Expecting {mark!r} delimiter", self._offset)
        self._advance(self._offset + 1)

    def take_value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._block, self._offset)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated string") or self._is_near_end(error.pos)
                if may_be_cut and self._read_more():
                    continue
                raise self._syntax_error(error.msg, error.pos) from error
            except RepeatedKeyError as error:
                raise InputError(f"{self.place}: {error}.") from error
            except RecursionError as error:
                raise InputError(f"{self.place}: the JSON is nested too deeply.") from error
            if not (self._is_near_end(end) and self._read_more()):  # a number may go on in the next block
                self._advance(end)
                return value

    def _is_near_end(self, offset: int) -> bool:
        return len(self._block) - offset <= _LONGEST_WORD

    def _advance(self, offset: int) -> None:
        if line_breaks := self._block.count("\n", self._offset, offset):
            self._line += line_breaks
            self._line_start = self._block.rfind("\n", self._offset, offset) + 1
        self._offset = offset

    def _read_more(self) -> bool:
        """Drop what was taken, and at least double the rest. Return False at the text's end."""
        rest = self._block[self._offset :]
        more = self._text.read(max(BLOCK_CHARACTERS, len(rest)))
        if more:
            self._block = rest + more
            self._line_start -= self._offset
            self._offset = 0
        return bool(more)

    def _syntax_error(self, cause: str, offset: int) -> InputError:
        row_place = self.place
        self._advance(offset)
        where = f"line {self._line}, column {offset - self._line_start + 1}"
        return InputError(f"{row_place}: not valid JSON ({cause}: {where}).")
