"""Counts NaN and inf in raw little-endian floats, with byte operations that run at C speed."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple


class FloatFormat(NamedTuple):
    width: int
    special: int
    """A value is non-finite when all of these bits are set."""
    payload: int
    """Such a value is NaN when any of these bits is set, and otherwise infinite."""


FORMATS = {
    "float64": FloatFormat(8, 0x7FF0_0000_0000_0000, 0x000F_FFFF_FFFF_FFFF),
    "float32": FloatFormat(4, 0x7F80_0000, 0x007F_FFFF),
    "bfloat16": FloatFormat(2, 0x7F80, 0x007F),
    "float16": FloatFormat(2, 0x7C00, 0x03FF),
    "float8_e5m2": FloatFormat(1, 0x7C, 0x03),
    "float8_e4m3fn": FloatFormat(1, 0x7F, 0x7F),
}


def count_nonfinite(data: bytes, number: FloatFormat) -> tuple[int, int]:
    """Return how many values are NaN, and how many are infinite."""
    # Each flag set is a big integer with one byte, 0 or 1, for each value.
    special = -1
    for place in reversed(range(number.width)):
        if mask := _byte(number.special, place):
            column = data[place :: number.width]
            if not any(value in column for value in _values_with_all(mask)):
                return 0, 0
            special &= int.from_bytes(column.translate(_has_all(mask)), "little")
    payload = 0
    for place in range(number.width):
        if mask := _byte(number.payload, place):
            payload |= int.from_bytes(data[place :: number.width].translate(_has_any(mask)), "little")
    nan = (special & payload).bit_count()
    return nan, special.bit_count() - nan


def _byte(bits: int, place: int) -> int:
    return (bits >> 8 * place) & 0xFF


@cache
def _values_with_all(mask: int) -> bytes:
    return bytes(value for value in range(256) if value & mask == mask)


@cache
def _has_all(mask: int) -> bytes:
    return bytes(value & mask == mask for value in range(256))


@cache
def _has_any(mask: int) -> bytes:
    return bytes(value & mask != 0 for value in range(256))
