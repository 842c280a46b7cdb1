"""Values in a config: their kinds, and how pydantic converts them, without importing pydantic."""

from __future__ import annotations

import json
import math
import re
from typing import Any, TypeGuard


class _Marker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        return False


ABSENT: Any = _Marker("ABSENT")
UNKNOWN: Any = _Marker("UNKNOWN")
"""A value that the config does not decide: a front end fills it, or it is already reported as wrong."""
INVALID: Any = _Marker("INVALID")

# One value of each kind that DeepSpeed's hand-written readers can tell apart.
SAMPLES: dict[str, Any] = {
    "null": None,
    "false": False,
    "true": True,
    "zero": 0,
    "one": 1,
    "int": 2,
    "float-zero": 0.0,
    "float-one": 1.0,
    "float": 1.5,
    "auto": "auto",
    "no-text": "",
    "text": "text",
    "no-list": [],
    "list": ["text"],
    "no-dict": {},
    "dict": {"text": 1},
}
_TRUE_WORDS = ("true", "t", "yes", "y", "on", "1")
_FALSE_WORDS = ("false", "f", "no", "n", "off", "0")
_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,400}(?:_[0-9]{1,40}){0,40})(?:\.0+)?\s*")


def kind_of(value: Any) -> str | None:
    """The name of the sample that `value` is like; None for an object that JSON cannot hold."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return {0: "zero", 1: "one"}.get(value, "int")
    if isinstance(value, float):
        return {0.0: "float-zero", 1.0: "float-one"}.get(value, "float")
    if isinstance(value, str) and value == "auto":
        return "auto"
    for python_type, kind in ((str, "text"), (list, "list"), (dict, "dict")):
        if isinstance(value, python_type):
            return kind if value else f"no-{kind}"
    return None


def is_number(value: Any) -> TypeGuard[float]:
    """Whether Python can compute with it, which includes bools."""
    return isinstance(value, (int, float))


def is_finite(value: Any) -> TypeGuard[float]:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def as_bool(value: Any) -> Any:
    if isinstance(value, str):
        word = value.lower()
        return True if word in _TRUE_WORDS else False if word in _FALSE_WORDS else INVALID
    return bool(value) if is_number(value) and value in (0, 1) else INVALID


def as_int(value: Any) -> Any:
    if isinstance(value, str):
        match = _INTEGER.fullmatch(value)
        return int(match[1]) if match else INVALID
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 2**63 else INVALID
    return int(value) if isinstance(value, int) else INVALID


def as_float(value: Any) -> Any:
    if is_number(value) or (isinstance(value, str) and value.isascii()):
        try:
            return float(value)
        except (ValueError, OverflowError):
            pass
    return INVALID


def unquoted(value: Any) -> Any:
    """The number, bool or null that a text spells, as in `"8"` or hjson's `False,`; else INVALID."""
    if not isinstance(value, str):
        return INVALID
    word = value.strip().removesuffix(",").lower()
    if word in ("true", "false", "none", "null"):
        return {"true": True, "false": False}.get(word)
    if as_int(word) is not INVALID and "." not in word:
        return as_int(word)
    number = as_float(word)
    return number if is_finite(number) else INVALID


def show(value: Any) -> str:
    """A value as JSON writes it, cut short for a message."""
    if isinstance(value, dict):
        return "an object" if value else "{}"
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return f"a value of type {type(value).__name__}"
    return text if len(text) <= 60 else f"{text[:57]}..."


def show_path(path: Any) -> str:
    """A path as JSON writes it. A long one loses its middle, since the name at its end tells most."""
    text = json.dumps(str(path), ensure_ascii=False)
    return text if len(text) <= 100 else f"{text[:30]}...{text[-67:]}"
