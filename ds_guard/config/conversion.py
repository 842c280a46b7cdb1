"""What a value becomes in one of DeepSpeed's pydantic blocks."""

from __future__ import annotations

import operator
from typing import Any

from ds_guard.config.schema import Key
from ds_guard.config.values import INVALID, as_bool, as_float, as_int, is_number, show

_NOUNS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "path": "a path",
    "list": "a list",
    "dict": "an object",
    "object": "a Python object, which JSON cannot hold",
}
_BOUNDS = (
    ("ge", operator.ge, "at least"),
    ("gt", operator.gt, "above"),
    ("le", operator.le, "at most"),
    ("lt", operator.lt, "below"),
)


def convert(key: Key, value: Any) -> Any:
    """The value after pydantic's lax conversion, or INVALID."""
    if isinstance(value, str) and key.path.startswith("zero_optimization.leaf_module."):
        return [value]
    if value is None and key.path == "zero_optimization.leaf_module":
        return {}
    if isinstance(value, str) and "str" in key.types:
        return value
    for name in key.types:
        converted = _convert_to(name, key, value)
        if converted is not INVALID:
            return converted
    return INVALID


def _convert_to(name: str, key: Key, value: Any) -> Any:
    match name:
        case "bool":
            return as_bool(value)
        case "int":
            return as_int(value)
        case "float":
            return as_float(value)
        case "choice":
            choice = as_int(value) if isinstance(key.choices[0], int) else value
            return choice if choice in key.choices else INVALID
        case "list" if isinstance(value, list):
            fits = all(_convert_to(key.items or "any", key, item) is not INVALID for item in value)
        case "str" | "path":
            fits = isinstance(value, str)
        case "dict":
            fits = isinstance(value, dict)
        case "null":
            fits = value is None
        case _:
            fits = name == "any"
    return value if fits else INVALID


def expected(key: Key) -> str:
    """What the key takes, in words."""
    if key.choices:
        choices = one_of(key.choices)
        return f"a list of {choices}" if "list" in key.types else choices
    if key.items == "str":
        return "a list of texts"
    return " or ".join(_NOUNS[name] for name in key.types if name in _NOUNS)


def one_of(choices: Any) -> str:
    *others, last = [show(choice) for choice in choices]
    return f"{', '.join(others)} or {last}" if others else last


def broken_bound(key: Key, value: Any) -> str | None:
    """The bound that a converted value breaks, in words."""
    if is_number(value):
        for word, holds, phrase in _BOUNDS:
            bound = getattr(key, word)
            if bound is not None and not holds(value, bound):
                return f"{phrase} {bound:g}"
    return None
