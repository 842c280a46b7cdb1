"""Explains why `json.load`, the reader of Transformers and Accelerate, refuses an Hjson text."""

from __future__ import annotations

import json
import re

from ds_guard.config.document import BOM, Document, Problem, Span
from ds_guard.config.paste_marks import paste_mark

_TOKEN = re.compile(r"[^\s,:{}\[\]]+|.?", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def strict_json_problem(document: Document) -> Problem | None:
    """The first thing that strict JSON refuses in a document that hjson reads."""
    if document.text.startswith(BOM):
        message = "the file starts with a byte order mark (BOM)"
        return Problem(message, "save it as UTF-8 without a BOM", Span(0, 1))
    try:
        json.loads(document.text)
    except json.JSONDecodeError as error:
        return paste_mark(document.text, error.pos) or _explain(document, error.pos)
    except ValueError:  # an integer with more digits than Python converts, which hjson took for text
        return Problem("a number is too long", "shorten it", document.entries[()].value)
    return None


def _explain(document: Document, offset: int) -> Problem:
    text = document.text
    match = _TOKEN.match(text, offset)
    token = match[0] if match else ""
    span = Span(offset, offset + len(token))
    before = text[:offset].rstrip()
    if token.startswith(("#", "//", "/*")):
        help = 'remove it, or keep the remark in a top-level "_comment" key'
        return Problem("comments are not JSON", help, span)
    # Python 3.13 points at the comma, and older releases at the bracket.
    if token == "," or (token in ("}", "]") and before.endswith(",")):
        comma = offset if token == "," else len(before) - 1
        return Problem("a trailing comma is not JSON", "remove this comma", Span(comma, comma + 1))
    root = document.entries[()].value
    if isinstance(document.data, dict) and text[root.start] != "{":
        return Problem("a config without outer braces is not JSON", "put { and } around it", span)
    starts_member = any(offset == (entry.key or entry.value).start for entry in document.entries.values())
    if starts_member and before and not before.endswith((",", "{", "[")):
        return Problem("a comma is missing", "add a comma here", Span(len(before) - 1, len(before)))
    if token.startswith("'"):
        return Problem("single quotes are not JSON", "use double quotes", span)
    if token in _PYTHON_WORDS:
        return Problem(f"{token} is Python, not JSON", f"write {_PYTHON_WORDS[token]}", span)
    for entry in document.entries.values():
        if entry.key and entry.key.start == offset:
            return Problem("a key without quotes is not JSON", "put the key in double quotes", entry.key)
        if entry.value.start <= offset < entry.value.end and text[entry.value.start] not in "{[\"'":
            help = "write a plain number, true, false or null, or put the text in double quotes"
            return Problem("text without quotes is not JSON", help, entry.value)
    return Problem("this is not valid JSON", "rewrite it as strict JSON", span)
