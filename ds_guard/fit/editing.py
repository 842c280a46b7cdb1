"""Sets one flag or key in the text that gives it. Each function returns the file's new text, or None."""

from __future__ import annotations

import json
import re
from typing import Any

from ds_guard.config.document import Document, KeyPath, Span
from ds_guard.launch.launch import Given, Launch
from ds_guard.lint.finding import Fix, SetValue
from ds_guard.lint.fixes.applying import apply_fix

_SUBSTITUTION = r"`[^`\n]*`|\$\((?:[^()\n]|\((?:[^()\n]|\([^()\n]*\))*\))*\)"
_VALUE = re.compile(rf"""(=|[ \t]+)(?:"[^"\n]*"|'[^'\n]*'|{_SUBSTITUTION}|[^\s;|&<>)"'\\]+)""")
Edited = tuple[Document, str] | None


def set_key(document: Document, path: KeyPath, value: Any) -> Edited:
    if isinstance(value, list) and (appended := _with_last_item(document, path, value)):
        return appended
    if edited := apply_fix(document, Fix((SetValue(path, value),))):
        return document, edited.text
    # A config inside a script or a recipe has places in that file, and cannot be parsed again on its own.
    if path in document.entries:
        return _spliced(document, document.entries[path].value, json.dumps(value))
    depth = max((depth for depth in range(len(path)) if path[:depth] in document.entries), default=None)
    start = document.entries[path[:depth]].value.start if depth is not None else 0
    if depth is None or not document.text.startswith("{", start):
        return None
    for name in reversed(path[depth:]):
        value = {name: value}
    return _spliced(document, Span(start + 1, start + 1), f"{json.dumps(value)[1:-1]}, ")


def set_given(given: Given, value: Any) -> Edited:
    document, span = given.place.document, given.place.span
    if path := next((path for path in document.entries if ".".join(map(str, path)) == given.name), None):
        return set_key(document, path, value)
    if not document.text.startswith(given.name, span.start):
        return None
    # The place of a value that comes from a variable is that of its assignment.
    after_name = span.start + len(given.name)
    written = None if given.value is True else _VALUE.match(document.text, after_name)
    end, joiner = (written.end(), written[1]) if written else (after_name, " ")
    return _spliced(document, Span(after_name, end), f"{joiner}{_as_word(value)}")


def add_argument(launch: Launch, name: str, value: Any) -> Edited:
    if launch.recipe:
        return set_key(launch.recipe, (name,), value)
    for given in reversed(list(launch.arguments.given.values())):
        document, start = given.place.document, given.place.span.start
        if given.name.startswith("--") and document.text.startswith(given.name, start):
            indent = document.text[document.line_span(document.position(start)[0]).start : start]
            gap = " " if indent.strip() else f" \\\n{indent}"
            return _spliced(document, Span(start, start), f"--{name} {_as_word(value)}{gap}")
    return None


def _with_last_item(document: Document, path: KeyPath, items: list[Any]) -> Edited:
    """Add a line to a YAML list that has one for each item but the last. Its comments stay."""
    before = document.entries.get((*path, len(items) - 2))
    if before is None or (*path, len(items) - 1) in document.entries:
        return None
    line = document.line_span(document.position(before.value.start)[0])
    dash = document.text[line.start : before.value.start]
    if dash.strip() != "-":
        return None
    newline = "\r\n" if "\r\n" in document.text else "\n"
    return _spliced(document, Span(line.end, line.end), f"{newline}{dash}{items[-1]}")


def _as_word(value: Any) -> str:
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _spliced(document: Document, span: Span, text: str) -> Edited:
    return document, document.text[: span.start] + text + document.text[span.end :]
