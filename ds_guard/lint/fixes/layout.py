"""How a document is laid out: its comments, commas, indentation and line endings."""

from __future__ import annotations

import re
from functools import cached_property

from ds_guard.config.document import LINE_BREAK, Document, KeyPath, Span

_HJSON_COMMENT = re.compile(r"(?:#|//)[^\r\n]*|/\*.*?\*/", re.DOTALL)
_YAML_COMMENT = re.compile(r"#[^\r\n]*")
_NOT_BREAK = re.compile(r"[^\r\n]")
_INDENT = re.compile(r"[ \t]*")
_COMMA = re.compile(r"\s*,")


class Layout:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.text = document.text
        self.is_yaml = document.syntax == "yaml"
        line_break = LINE_BREAK.search(self.text)
        self.newline = line_break[0] if line_break else "\n"
        self._children: dict[KeyPath, list[KeyPath]] = {}
        for path in sorted(document.entries, key=self.start):
            if path:
                self._children.setdefault(path[:-1], []).append(path)

    def members(self, path: KeyPath) -> list[KeyPath]:
        """The paths directly inside a value, in the order written."""
        return self._children.get(path, [])

    def start(self, path: KeyPath) -> int:
        entry = self.document.entries[path]
        return (entry.key or entry.value).start

    def end(self, path: KeyPath) -> int:
        """Where the value ends. A block without brackets ends with its last member."""
        if self.members(path) and not self.is_bracketed(path):
            return self.end(self.members(path)[-1])
        return self.document.entries[path].value.end

    def is_bracketed(self, path: KeyPath) -> bool:
        return self.text.startswith(("{", "["), self.document.entries[path].value.start)

    @cached_property
    def comments(self) -> list[Span]:
        pattern = _YAML_COMMENT if self.is_yaml else _HJSON_COMMENT
        tokens = [entry.key for entry in self.document.entries.values() if entry.key]
        for path, entry in self.document.entries.items():
            if not self.members(path) and not self.is_bracketed(path):
                tokens.append(entry.value)
        found, offset = [], 0
        for start, end in [*sorted(tokens), (len(self.text), len(self.text))]:
            found += [Span(*match.span()) for match in pattern.finditer(self.text, offset, start)]
            offset = max(offset, end)
        return found

    @cached_property
    def code(self) -> str:
        """The text with its comments blanked out."""
        parts, offset = [], 0
        for start, end in self.comments:
            parts += [self.text[offset:start], _NOT_BREAK.sub(" ", self.text[start:end])]
            offset = end
        return "".join(parts) + self.text[offset:]

    def comments_within(self, start: int, end: int) -> list[str]:
        return [self.text[slice(*span)] for span in self.comments if start <= span.start < end]

    def comma_after(self, path: KeyPath) -> int | None:
        comma = _COMMA.match(self.code, self.end(path))
        return comma.end() - 1 if comma else None

    def line(self, offset: int) -> Span:
        return self.document.line_span(self.document.position(offset)[0])

    def indent_at(self, offset: int) -> str:
        indent = _INDENT.match(self.text, self.line(offset).start)
        return indent[0] if indent else ""

    def starts_line(self, offset: int) -> bool:
        return not self.text[self.line(offset).start : offset].strip(" \t")

    def rest_of_line(self, offset: int) -> Span | None:
        """From `offset` to the line's end, if only a comma and whole comments stand there."""
        end = self.line(offset).end
        if self.code[offset:end].strip(" \t,") or any(start < end < stop for start, stop in self.comments):
            return None
        return Span(offset, end)

    @cached_property
    def indent_unit(self) -> str | None:
        """One level of indentation, or None for a file that indents nothing."""
        for path in sorted(self.document.entries, key=len):
            if path and self.starts_line(self.start(path)):
                outer = self.indent_at(self.start(path[:-1]))
                if unit := self.indent_at(self.start(path))[len(outer) :]:
                    return unit
        return None
