"""Tells one save's files from another's by their content, at a cost that does not grow with their size."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.checkpoints.set_aside import original_name
from ds_guard.checkpoints.shards import open_shard

Sample = tuple[int, str]
"""A file's size, and a digest of a few pieces of it. The last piece of a torch file holds its checksums."""

_PIECES = 8
_PIECE_BYTES = 2**12


def sample_file(path: Path) -> Sample | None:
    """Return None for a file that cannot be read."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            last = max(0, size - _PIECE_BYTES)
            starts = sorted({last * number // (_PIECES - 1) for number in range(_PIECES)})
            pieces = b"".join(os.pread(file.fileno(), _PIECE_BYTES, start) for start in starts)
    except OSError:
        return None
    return size, hashlib.sha256(pieces).hexdigest()[:16]


def sample_files(checkpoint: Checkpoint) -> dict[str, Sample]:
    """Sample what the last save wrote, by name, model files first."""
    samples = ((checkpoint.name_of(path), sample_file(path)) for path in checkpoint.saved_files())
    return {name: sample for name, sample in samples if sample}


def are_unchanged(folder: Path, samples: Mapping[str, Sample]) -> bool:
    return all(sample_file(folder / name) == sample for name, sample in samples.items())


def was_saved_over(folder: Path, samples: Mapping[str, Sample]) -> bool:
    """Whether another save has replaced these files. One that was removed or damaged has not been."""
    for name, sample in samples.items():
        if (present := sample_file(folder / name)) is not None:
            return present != sample and _is_whole(folder / name)
    return False


def fingerprint(checkpoint: Checkpoint) -> str:
    """Name the save that a checkpoint holds, whether or not it has a record. A copy has the same name."""
    first = next(iter(checkpoint.files), None)
    return f"{original_name(checkpoint.path)} {first and sample_file(first)}"


def _is_whole(path: Path) -> bool:
    try:
        with open_shard(path):
            return True
    except Exception:  # a damaged pickle can raise nearly anything
        return False
