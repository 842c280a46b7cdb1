"""Turns a file, a text or a dict into a `Document`. Bad input is recorded in it, never raised."""

from __future__ import annotations

import json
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
_OPENS_WITH_BRACE = re.compile(r"\ufeff?(?:\s|(?:#|//)[^\r\n]*[\r\n])*(?:\{|/\*)")
# Keys of Accelerate files, recipes and GPT-NeoX files, which are read as YAML even when they are in braces.
_KEY_OF_YAML_FILE = re.compile(
    r"""\b(?:compute_environment|distributed_type|deepspeed(?:_config)?|strategy|num[-_]layers)["']?[ \t]*:"""
)
_LFS_POINTER = "version https://git-lfs.github.com/spec/"
_SAVE_AS_UTF8 = "save the file as UTF-8"

Syntax = Literal["hjson", "yaml"]


def read_document(
    path: str | os.PathLike[str], name: str | None = None, syntax: Syntax | None = None
) -> Document:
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
        return Document(name, None, syntax=syntax or _syntax(name, ""), unreadable=problem)
    return parse_document(data, name, syntax)


def parse_document(data: bytes | str, name: str, syntax: Syntax | None = None) -> Document:
    """Parses Hjson or YAML. Without `syntax`, the name and the text decide which."""
    text = data if isinstance(data, str) else data[:MAX_BYTES].decode("utf-8", "replace")
    document = _read(data, text, name, syntax or _syntax(name, text))
    if syntax is None and document.unreadable and document.syntax == "hjson" and _has_yaml_name(name):
        as_yaml = _read(data, text, name, "yaml")  # such as {type: AdamW}, for a script that loads it itself
        return document if as_yaml.unreadable else as_yaml
    return document


def _read(data: bytes | str, text: str, name: str, syntax: Syntax) -> Document:
    limit = MAX_YAML_BYTES if syntax == "yaml" else MAX_BYTES
    try:
        if len(data) > limit:
            text = ""
            size = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
            raise UnreadableError.past_limit(f"is larger than {size}", 0)
        if isinstance(data, bytes) and (problem := _encoding_problem(data)):
            return Document(name, None, text if problem.span.end else "", syntax, unreadable=problem)
        if text.startswith(_LFS_POINTER):
            problem = Problem("the file is a Git LFS pointer", "fetch it with `git lfs pull`", Span(0, 7))
            return Document(name, None, text, syntax, unreadable=problem)
        return _parse(text, name, syntax)
    except UnreadableError as error:
        mark = None if error.problem.over_limit else paste_mark(text, error.problem.span.start)
        return Document(name, None, text, syntax, unreadable=mark or error.problem)


def dict_document(data: Any, name: str) -> Document:
    """Wraps a config that was given as a Python value, without copying it."""
    return Document(name, data)


def _has_yaml_name(name: str) -> bool:
    return name.lower().endswith(YAML_SUFFIXES)


def _syntax(name: str, text: str) -> Syntax:
    if _has_yaml_name(name):
        # DeepSpeed and its front ends pay no heed to a config's suffix, and to YAML 2e8 would be text.
        return (
            "hjson"
            if _OPENS_WITH_BRACE.match(text, 0, MAX_YAML_BYTES) and not _KEY_OF_YAML_FILE.search(text)
            else "yaml"
        )
    return "yaml" if not name.lower().endswith("json") and _ACCELERATE_KEY.search(text) else "hjson"


def _parse(text: str, name: str, syntax: str) -> Document:
    if syntax == "yaml":
        from ds_guard.config.yaml_parser import parse_yaml  # PyYAML is slow to import

        return parse_yaml(text, name)
    document = parse_hjson(text, name)
    document.not_strict_json = strict_json_problem(document)
    return document


def _encoding_problem(data: bytes) -> Problem | None:
    encoding = json.detect_encoding(data).upper()
    if not encoding.startswith("UTF-8"):
        help = f"{_SAVE_AS_UTF8} (in Windows PowerShell, > writes UTF-16)"
        return Problem(f"the file looks like {encoding}, and configs are read as UTF-8", help, Span(0, 0))
    try:
        data.decode("utf-8")
    except UnicodeDecodeError as error:
        offset = len(data[: error.start].decode("utf-8"))
        message = f"the file is not UTF-8 text: byte 0x{data[error.start]:02x} cannot be decoded"
        return Problem(message, _SAVE_AS_UTF8, Span(offset, offset + 1))
    return None
