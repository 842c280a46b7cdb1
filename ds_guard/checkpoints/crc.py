"""Lets the parts of a CRC-32 be computed apart, in any order. Python's zlib has no `crc32_combine`."""

from __future__ import annotations

from functools import cache

# Polynomials over GF(2), as zlib writes them: the highest bit is the constant term.
_MODULUS = 0xEDB88320
_X_TO_THE_8 = 1 << 23


def share_of_crc(crc: int, bytes_after: int) -> int:
    """Return what a part with this CRC adds to the CRC of the whole, which is the XOR of all shares."""
    for bit in range(bytes_after.bit_length()):
        if bytes_after >> bit & 1:
            crc = _multiply(crc, _shift_by_bytes(bit))
    return crc


@cache
def _shift_by_bytes(power: int) -> int:
    """Return the factor that moves a CRC past 2**power bytes."""
    return _multiply(_shift_by_bytes(power - 1), _shift_by_bytes(power - 1)) if power else _X_TO_THE_8


def _multiply(left: int, right: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (_MODULUS if right & 1 else 0)
    return product
