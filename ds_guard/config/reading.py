"""Turns a file, a text or a dict into a `Document`. Bad input is recorded in it, never raised."""

from __future__ import annotations

import codecs
import os
import re
from typing import Any, Literal

from ds_guard.config.document import MAX_BYTES, MAX_YAML_BYTES, Document, Problem, Span, UnreadableError
from ds_guard.config.hjson_parser import parse_hjson
from ds_guard.config.paste_marks import paste_mark
from ds_guard.config.strict_json import strict_json_problem

YAML_SUFFIXES = (".yaml", ".yml")

_ACCELERATE_KEY = re.compile(
    r"^\ufeff?(?:compute_environment|distributed_type|deepspeed_config)[ \t]*:", re.MULTILINE
)
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_SAVE_AS_UTF8 = "save the file as UTF-8"


def read_document(path: str | os.PathLike[str], name: str | None = None) -> Document:
    """Reads a config file. `name` is how findings spell its path."""
    name = os.fspath(path) if name is None else name
    try:
        with open(path, "rb") as file:
            # Asking for the whole limit at once would allocate it for every small file.
            data = file.read(2**16)
            if len(data) == 2**16:
                data += file.read(MAX_BYTES)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        problem = Problem(f"the file cannot be read: {reason}", "check its path and permissions", Span(0, 0))
        return Document(name, None, syntax=_syntax(name, ""), unreadable=problem)
    return parse_document(data, name)


def parse_document(data: bytes | str, name: str) -> Document:
    """Parses Hjson, or YAML where the name or the keys show an Accelerate file."""
    text = data if isinstance(data, str) else data[:MAX_BYTES].decode("utf-8", "replace")
    syntax = _syntax(name, text)
    limit = MAX_YAML_BYTES if syntax == "yaml" else MAX_BYTES
    try:
        if len(data) > limit:
            text = ""
            size = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
            raise UnreadableError.past_limit(f"is larger than {size}", 0)
        if isinstance(data, bytes):
            _require_utf8(data)
        document = _parse(text, name, syntax)
    except UnreadableError as error:
        mark = None if error.problem.over_limit else paste_mark(text, error.problem.span.start)
        document = Document(name, None, text, syntax, unreadable=mark or error.problem)
    if not isinstance(document.data, dict) and (problem := _not_text(data)):
        return Document(name, None, "", syntax, unreadable=problem)
    return document


def dict_document(data: Any, name: str) -> Document:
    """Wraps a config that was given as a Python value, without copying it."""
    return Document(name, data)


def _syntax(name: str, text: str) -> Literal["hjson", "yaml"]:
    lowered = name.lower()
    if lowered.endswith(YAML_SUFFIXES):
        return "yaml"
    return "yaml" if not lowered.endswith("json") and _ACCELERATE_KEY.search(text) else "hjson"


def _parse(text: str, name: str, syntax: str) -> Document:
    if syntax == "yaml":
        from ds_guard.config.yaml_parser import parse_yaml  # PyYAML is slow to import

        return parse_yaml(text, name)
    document = parse_hjson(text, name)
    document.not_strict_json = strict_json_problem(document)
    return document


def _require_utf8(data: bytes) -> None:
    try:
        data.decode("utf-8")
    except UnicodeDecodeError as error:
        offset = len(data[: error.start].decode("utf-8"))
        message = f"the file is not UTF-8: byte 0x{data[error.start]:02x} cannot be decoded"
        raise UnreadableError(message, _SAVE_AS_UTF8, offset, offset + 1) from None


def _not_text(data: bytes | str) -> Problem | None:
    """Names the real cause where a parser has only stumbled over a wide encoding or binary data."""
    head = data[:1024] if isinstance(data, bytes) else data[:1024].encode("utf-8", "replace")
    encoding = next((name for mark, name in _WIDE_MARKS.items() if head.startswith(mark)), None)
    if encoding is None and b"\0" not in head:
        return None
    zeros = sorted((head[0::2].count(0), head[1::2].count(0)))
    if encoding is None and zeros[0] == 0 and zeros[1] >= max(2, len(head) // 3):
        encoding = "UTF-16"
    if encoding:
        help = f"{_SAVE_AS_UTF8} (in Windows PowerShell, > writes UTF-16)"
        return Problem(f"the file is {encoding}, and configs are read as UTF-8", help, Span(0, 0))
    return Problem("the file is binary data, not text", "check that this is the right file", Span(0, 0))
