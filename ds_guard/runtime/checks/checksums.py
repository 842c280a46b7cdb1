"""Checksums of tensors' bits, which tell whether two are equal without keeping or sending either."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

Key = TypeVar("Key")
_LANES = 64
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_readable(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor with values. A subclass may be sharded, packed or not yet made."""
    if type(tensor) not in (Tensor, Parameter) or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return tensor.numel() > 0 and not (tensor.is_meta or tensor.is_quantized or tensor.is_complex())


def lane_sums(tensor: Tensor) -> Tensor:
    """Return a few sums of a readable tensor's bits, on its device, in one pass and with no host sync.

    Several sums make it unlikely that one value's rise hides another's fall.
    """
    bits = tensor.detach().resolve_neg().reshape(-1).contiguous().view(_INTEGERS[tensor.element_size()])
    whole = len(bits) - len(bits) % _LANES
    if not whole:
        return bits.clone()
    sums = bits[:whole].view(-1, _LANES).sum(0, dtype=bits.dtype)
    return sums if whole == len(bits) else torch.cat([sums, bits[whole:]])


def read_sums(sums: Mapping[Key, Tensor]) -> dict[Key, int]:
    """Turn each result of `lane_sums` into one number, with one copy to the host for each device and type."""
    groups: dict[tuple[torch.device, torch.dtype], list[Key]] = defaultdict(list)
    for key, vector in sums.items():
        groups[vector.device, vector.dtype].append(key)
    found: dict[Key, int] = {}
    for keys in groups.values():
        vectors = torch.cat([sums[key] for key in keys]).cpu().split([len(sums[key]) for key in keys])
        found |= {key: digest(vector.tolist()) for key, vector in zip(keys, vectors, strict=True)}
    return {key: found[key] for key in sums}


def checksums(tensors: Mapping[Key, Tensor]) -> dict[Key, int]:
    """Return a checksum of each tensor that is readable."""
    return read_sums({key: lane_sums(tensor) for key, tensor in tensors.items() if is_readable(tensor)})


def digest(plain: object) -> int:
    """Return a number for plain values that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(plain).encode(), digest_size=7).digest(), "big")
