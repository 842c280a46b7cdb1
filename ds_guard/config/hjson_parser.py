"""Reads Hjson to the same values as the `hjson` package, and records where each one stands."""

from __future__ import annotations

import math
import re
from typing import Any

from ds_guard.config.document import (
    BOM,
    MAX_DEPTH,
    MAX_VALUES,
    Document,
    Duplicate,
    Entry,
    KeyPath,
    Span,
    UnreadableError,
)

_GAP = re.compile(r"(?:[ \t\r\n]+|(?:#|//)[^\r\n]*|/\*.*?\*/)*", re.DOTALL)
_PLAIN_STRING = re.compile(r'"([^"\\\x00-\x1f]*)"')
_BARE_KEY = re.compile(r"([^ \t\r\n{}\[\],:]+)([ \t\r\n]*)")
_VALUE_END = r"(?=[,}\]#\r\n]|/[/*]|\Z)"
_NUMBER = re.compile(rf"(-?(?:0|[1-9]\d*)((?:\.\d+)?(?:[eE][-+]?\d+)?))[ \t]*{_VALUE_END}")
_WORD = re.compile(rf"(true|false|null)[^\S\r\n]*{_VALUE_END}")
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_LONE_CARRIAGE_RETURN = re.compile(r"\r(?!\n)")
_WORDS = {"true": True, "false": False, "null": None}
_MISREAD_BOM = "\xef\xbb\xbf"


class _ReaderCrashError(UnreadableError):
    """Text on which hjson raises a raw Python error, and so tries no second reading."""


def parse_hjson(text: str, name: str) -> Document:
    """Raises `UnreadableError` for text that DeepSpeed cannot read."""
    # DeepSpeed opens the file in text mode, where a lone CR ends a line. Offsets stay the same.
    parser = _Parser(_LONE_CARRIAGE_RETURN.sub("\n", text))
    data = parser.root()
    return Document(name, data, text, "hjson", parser.entries, parser.duplicates)


def skip_gap(text: str, offset: int) -> int:
    """The offset after any white space and comments."""
    gap = _GAP.match(text, offset)
    assert gap is not None  # the pattern matches the empty string
    end = gap.end()
    if text.startswith("/*", end):
        raise _ReaderCrashError("this comment is never closed", "end it with */", end, end + 2)
    return end


class _Parser:
    """Each method takes the offset where its part starts, and returns the offset after it too."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.entries: dict[KeyPath, Entry] = {}
        self.duplicates: list[Duplicate] = []
        self._values = 0
        self._swallowed_bracket: Span | None = None

    def root(self) -> Any:
        text = self.text
        mark = next((mark for mark in (BOM, _MISREAD_BOM) if text.startswith(mark)), "")
        start = skip_gap(text, len(mark))
        if start == len(text):
            what = "holds only comments" if text[len(mark) :].strip() else "is empty"
            help = 'a config needs at least a batch size: {"train_micro_batch_size_per_gpu": 1}'
            raise UnreadableError(f"the file {what}", help, 0, 0)
        data, end = self._value(start, ()) if text[start] in "{[" else self._root_without_braces(start)
        extra = skip_gap(text, end)
        if extra != len(text):
            help = "remove it, or the bracket that ends the config too early"
            raise UnreadableError("there is text after the end of the config", help, extra, extra + 1)
        self.entries[()] = Entry(None, Span(start, end))
        return data

    def _root_without_braces(self, start: int) -> tuple[Any, int]:
        try:
            return self._members(start, (), opening=None)
        except UnreadableError as error:
            if isinstance(error, _ReaderCrashError) or error.problem.over_limit:
                raise
            self.entries.clear()
            self.duplicates.clear()
            try:
                value, end = self._value(start, ())
            except UnreadableError:
                raise error from None
            if skip_gap(self.text, end) != len(self.text):
                raise
            return value, end

    def _value(self, start: int, path: KeyPath) -> tuple[Any, int]:
        text = self.text
        self._values += 1
        if self._values > MAX_VALUES:
            raise UnreadableError.past_limit(f"holds more than {MAX_VALUES:,} values", start)
        first = text[start : start + 1]
        if first == '"':
            return self._string(start)
        if first in ("{", "["):
            if len(path) >= MAX_DEPTH:
                raise UnreadableError.past_limit(f"is nested more than {MAX_DEPTH} levels deep", start)
            if first == "[":
                return self._items(start, path)
            return self._members(skip_gap(text, start + 1), path, opening=start)
        if first == "'":
            return self._multiline_string(start) if text.startswith("'''", start) else self._string(start)
        if not first:
            help = "the file looks cut short; complete it"
            raise UnreadableError("the file ends where a value should be", help, start, start)
        if first in "}],:":
            help = "write a value before it, or remove it"
            raise UnreadableError(f"found '{first}' where a value should be", help, start, start + 1)
        return self._bare_value(start)

    def _members(self, offset: int, path: KeyPath, opening: int | None) -> tuple[dict[str, Any], int]:
        text = self.text
        members: dict[str, Any] = {}
        closing = "" if opening is None else "}"
        while text[offset : offset + 1] != closing:
            if opening is not None and offset == len(text):
                raise self._never_closed(opening, "}")
            key, key_end = self._key(offset)
            key_span, member = Span(offset, key_end), (*path, key)
            colon = key_end if text.startswith(":", key_end) else skip_gap(text, key_end)
            if not text.startswith(":", colon):
                raise UnreadableError("this key has no ':' after it", 'write "key": value', *key_span)
            if key in members:
                self.duplicates.append(Duplicate(member, self.entries[member].key or key_span, key_span))
                self._forget(member, members[key])
            start = skip_gap(text, colon + 1)
            members[key], end = self._value(start, member)
            self.entries[member] = Entry(key_span, Span(start, end))
            offset = self._after_separator(end)
        return members, offset + len(closing)

    def _items(self, opening: int, path: KeyPath) -> tuple[list[Any], int]:
        items: list[Any] = []
        offset = skip_gap(self.text, opening + 1)
        while not self.text.startswith("]", offset):
            if offset == len(self.text):
                raise self._never_closed(opening, "]")
            item = (*path, len(items))
            value, end = self._value(offset, item)
            items.append(value)
            self.entries[item] = Entry(None, Span(offset, end))
            offset = self._after_separator(end)
        return items, offset + 1

    def _after_separator(self, offset: int) -> int:
        if not self.text.startswith(",", offset):
            offset = skip_gap(self.text, offset)
        return skip_gap(self.text, offset + 1) if self.text.startswith(",", offset) else offset

    def _forget(self, path: KeyPath, value: Any) -> None:
        """Drops the places inside a value that a duplicate key replaces."""
        if isinstance(value, dict | list):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                del self.entries[(*path, key)]
                self._forget((*path, key), inner)

    def _never_closed(self, opening: int, closing: str) -> UnreadableError:
        if self._swallowed_bracket:
            message = "this unquoted text runs to the end of its line, and takes a closing bracket with it"
            help = "put text in double quotes; write true, false and null in lower case"
            return UnreadableError(message, help, *self._swallowed_bracket)
        help = f"add the missing '{closing}'; the file may be cut short"
        return UnreadableError(f"this '{self.text[opening]}' is never closed", help, opening, opening + 1)

    def _key(self, start: int) -> tuple[str, int]:
        text = self.text
        if text.startswith(('"', "'"), start):
            return self._string(start)
        bare = _BARE_KEY.match(text, start)
        if bare is None:
            help = "remove it, or check the brackets and commas before it"
            found = text[start : start + 1]
            raise UnreadableError(f"found '{found}' where a key should be", help, start, start + 1)
        if not text.startswith(":", bare.end()):
            help = 'write "key": value, with the key in double quotes'
            raise UnreadableError("expected a key and ':' here", help, start, bare.end(1))
        return bare[1].rstrip() if bare[2] else bare[1], bare.end(1)

    def _string(self, start: int) -> tuple[str, int]:
        if plain := _PLAIN_STRING.match(self.text, start):
            return plain[1], plain.end()
        from hjson.decoder import scanstring

        try:
            value, end = scanstring(self.text, start + 1)
        except ValueError as error:
            raise self._bad_string(start, error) from None
        return value, end

    def _bad_string(self, start: int, error: ValueError) -> UnreadableError:
        reason, at = getattr(error, "msg", "escape"), getattr(error, "pos", start)
        if "escape" in reason:
            help = r"write a backslash as \\, or use / in paths"
            backslash = max(start, self.text.rfind("\\", start, at + 1))
            kind = UnreadableError if hasattr(error, "pos") else _ReaderCrashError
            return kind("this backslash starts no valid escape", help, backslash, backslash + 2)
        if "control" in reason and self.text[at - 1] not in "\r\n":
            help = rf"remove it, or write it as \u{ord(self.text[at - 1]):04x}"
            return UnreadableError("a string holds a raw control character", help, at - 1, at)
        help = f"add the closing {self.text[start]} on the same line"
        return UnreadableError("this string is never closed", help, start, start + 1)

    def _multiline_string(self, start: int) -> tuple[str, int]:
        text = self.text
        line_break = text.rfind("\n", 0, start)
        if line_break < 0:
            # hjson's search for the indentation wraps around to the end of the file.
            if "\n" not in text:
                message = "DeepSpeed's reader crashes on ''' in a file of one line"
                raise _ReaderCrashError(message, "use double quotes", start, start + 3)
            line_break = text.rfind("\n") - len(text)
        end = text.find("'''", start + 3)
        if end < 0:
            blank_rest = not text[start + 3 :].strip(" \t\r")
            kind = _ReaderCrashError if blank_rest else UnreadableError
            raise kind("this string is never closed", "end it with '''", start, start + 3)
        indent = start - line_break - 1
        first, *rest = text[start + 3 : end].replace("\r", "").lstrip(" \t").split("\n")
        lines = [line[:indent].lstrip(" \t") + line[indent:] for line in rest]
        return "\n".join([first, *lines] if first else lines).removesuffix("\n"), end + 3

    def _bare_value(self, start: int) -> tuple[Any, int]:
        if number := _NUMBER.match(self.text, start):
            return _to_number(number), number.end(1)
        if word := _WORD.match(self.text, start):
            return _WORDS[word[1]], start + len(word[0].rstrip(" \t"))
        rest = _REST_OF_LINE.match(self.text, start)
        assert rest is not None  # the pattern matches the empty string
        value = rest[0].strip()
        end = start + len(rest[0].rstrip(" \t"))
        if value.count("}") > value.count("{") or value.count("]") > value.count("["):
            self._swallowed_bracket = Span(start, end)
        return value, end


def _to_number(match: re.Match[str]) -> int | float:
    try:
        number = float(match[1]) if match[2] else int(match[1])
    except ValueError:  # more digits than Python converts
        number = math.inf
    if isinstance(number, int):
        return number
    if math.isinf(number):
        message = "this number is too large, and DeepSpeed's reader crashes on it"
        raise _ReaderCrashError(message, "use a number below 1e308", *match.span(1))
    return int(number) if number.is_integer() and abs(number) < 1e10 else number
