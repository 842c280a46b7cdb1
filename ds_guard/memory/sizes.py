"""Sizes of cards and hosts, as people and Slurm write them."""

from __future__ import annotations

import re

MIB, GIB = 2**20, 2**30

# What CUDA can use of each card, in GiB. It is less than the name says, most of all with ECC on GDDR.
# A name without a size stands for a card that is sold in one size, or mostly so.
GPUS = {
    "t4": 14.6,
    "v100-16": 15.8,
    "v100-32": 31.7,
    "a10": 22.0,
    "a10g": 22.0,
    "a30": 23.5,
    "a40": 44.3,
    "a100-40": 39.4,
    "a100-80": 79.1,
    "a800-80": 79.1,
    "a5000": 23.6,
    "a6000": 47.4,
    "l4": 22.0,
    "l40": 44.3,
    "l40s": 44.3,
    "h20": 95.0,
    "h100": 79.1,
    "h100-80": 79.1,
    "h100-94": 93.0,
    "h800": 79.1,
    "h200": 139.7,
    "gh200-96": 94.5,
    "b200": 178.3,
    "rtx3090": 23.6,
    "rtx4090": 23.5,
    "rtx5090": 31.3,
}
_DECORATIONS = re.compile(r"nvidia|tesla|geforce|sxm\d?|pcie|hbm\de?|nvl|(?<=\d)gi?b$")
_SLURM_SIZE = re.compile(r"(\d{1,12})([kmgt]?)b?", re.IGNORECASE)


def gpu_name(written: str) -> str | None:
    """The entry of `GPUS` for `a100_80gb`, `NVIDIA-A100-SXM4-80GB` and the like."""
    words = "".join(_DECORATIONS.sub("", word) for word in re.split(r"[\s_-]+", written.lower()))
    spellings = (words, words.removeprefix("rtx"), f"rtx{words}")
    return next((name for name in GPUS if name.replace("-", "") in spellings), None)


def slurm_bytes(written: str) -> int | None:
    """A value of `--mem`, which is in MiB unless it has a unit. 0 asks for the whole node."""
    match = _SLURM_SIZE.fullmatch(written)
    return (int(match[1]) * 1024 ** " kmgt".index(match[2].lower() or "m") or None) if match else None


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB or size == 0 else f"{max(size / MIB, 1):,.0f} MiB"
