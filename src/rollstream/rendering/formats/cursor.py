"""A position in a model's text, with readers for the values that calls are made of.

Every reader moves forward or raises ValueError, so a call is read in time that is linear in its length.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

MAX_DEPTH = 64

_SPACE = re.compile(r"\s*")
_NUMBER = r"-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"
_QUOTED = r"""'((?:[^'\\]|\\.)*+)'|"((?:[^"\\]|\\.)*+)\""""
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}


class NumberText(str):
    """A number as the model spelled it, since `3.10` must not become `3.1` where the tool takes a string."""

    __slots__ = ()


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


# Models write line breaks in strings unescaped, which `strict` would refuse.
_json = json.JSONDecoder(parse_int=NumberText, parse_float=NumberText, parse_constant=_refuse_constant, strict=False)


class Cursor:
    """Reads a text from left to right. White space before a pattern or a value is skipped."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text, self.position = text, position

    def take(self, pattern: str) -> re.Match[str] | None:
        """Move past a regular expression, if it comes next."""
        match = re.compile(pattern, re.DOTALL).match(self.text, self._next())
        self.position = match.end() if match else self.position
        return match

    def expect(self, pattern: str) -> re.Match[str]:
        if not (match := self.take(pattern)):
            raise ValueError(f"expected {pattern} at {self.position}")
        return match

    def until(self, marker: str) -> str:
        """Move past the next `marker`, and return exactly the text before it."""
        start, end = self.position, self.text.index(marker, self.position)
        self.position = end + len(marker)
        return self.text[start:end]

    def items(self, closing: str) -> Iterator[None]:
        """Yield before each item of a list with commas, and move past the pattern that closes it."""
        while not self.take(closing):
            yield
            if not self.take(","):
                self.expect(closing)
                return

    def json(self) -> Any:
        try:
            value, self.position = _json.raw_decode(self.text, self._next())
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None
        return value

    def literal(self, quote: str | None = None, depth: int = 0) -> Any:
        """Read a value in the syntax of Python or JSON, whose keys need no quotes.

        `quote` is a further marker that may enclose a string, in which nothing is escaped.
        """
        if depth > MAX_DEPTH:
            raise ValueError("the value is nested too deeply")
        if quote and self.take(re.escape(quote)):
            return self.until(quote)
        if match := self.take(_QUOTED):
            return _unescape(match[1] or match[2] or "")
        if self.take(r"\["):
            return [self.literal(quote, depth + 1) for _ in self.items(r"\]")]
        if self.take(r"\("):
            return [self.literal(quote, depth + 1) for _ in self.items(r"\)")]
        if self.take(r"\{"):
            return {self._key(quote, depth): self.literal(quote, depth + 1) for _ in self.items(r"\}")}
        if match := self.take(_NUMBER):
            return NumberText(match[0])
        return _CONSTANTS[self.expect("|".join(_CONSTANTS))[0]]

    def _key(self, quote: str | None, depth: int) -> str:
        bare = self.take(r"[\w$@.-]+(?: [\w$@.-]+)*")
        key = bare[0] if bare else self.literal(quote, depth + 1)
        self.expect(":")
        if not isinstance(key, str):
            raise ValueError("a key is not text")
        return key

    def _next(self) -> int:
        space = _SPACE.match(self.text, self.position)
        return space.end() if space else self.position


def whole(text: str, python: bool = False) -> Any:
    """Return the one JSON value, or with `python` the one literal, that a text consists of."""
    cursor = Cursor(text)
    value = cursor.literal() if python else cursor.json()
    cursor.expect(r"\Z")
    return value


def _unescape(body: str) -> str:
    def escape(match: re.Match[str]) -> str:
        return "/" if match[0] == r"\/" else codecs.decode(match[0], "unicode_escape")

    # An unknown escape keeps its backslash, as in Python. The trip through UTF-16 joins JSON's surrogate pairs.
    text = re.sub(r"""\\(?:[\\'"/bfnrt]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})""", escape, body)
    return text.encode("utf-16", "surrogatepass").decode("utf-16")
