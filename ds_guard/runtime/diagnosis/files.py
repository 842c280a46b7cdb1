"""Replay files: a faulty micro-batch with its random state and context, readable without running code."""

from __future__ import annotations

import dataclasses
import hashlib
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_guard.errors import UsageError
from ds_guard.runtime.diagnosis.held import HeldCall
from ds_guard.runtime.tensors.copies import map_tensors
from ds_guard.runtime.tensors.trees import tensors_in

FORMAT = "ds_guard replay"
FORMAT_VERSION = 1
FOLDER = "replays"


@dataclass
class ReplayFile:
    """What a replay file holds."""

    step: int
    rank: int
    micro_batch: int
    dtype: torch.dtype | None
    """The half precision to which DeepSpeed cast the model, if any."""
    loss_was_bad: bool
    fingerprints: dict[str, str]
    buffers: dict[str, Tensor]
    evaluating_modules: list[str]
    calls: list[HeldCall]


def fingerprint(weights: Tensor) -> str:
    raw = weights.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    return hashlib.blake2b(raw.numpy().data, digest_size=8).hexdigest()


def _plain(value: Any) -> Any:
    """Only what torch's restricted loader accepts."""
    if isinstance(value, Tensor):
        # A copy, since a view would bring its whole storage along.
        return value.detach().to("cpu", copy=True).requires_grad_(value.requires_grad)
    if value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, torch.dtype):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(member) for key, member in value.items()}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if type(value).__module__ == "numpy":
        return value.tolist()
    if isinstance(value, HeldCall | ReplayFile):
        return {
            field.name: _plain(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if field.metadata.get("stored", True)
        }
    raise ValueError(f"an input of type {type(value).__name__} could not be loaded safely")


def save_replay(replay: ReplayFile, run_dir: Path, max_files: int, max_bytes: int) -> Path | None:
    """Returns None once the run has its `max_files`. The earliest faults are the ones kept."""
    folder = run_dir / FOLDER
    if len(list(folder.glob("*.pt"))) >= max_files:
        return None
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(replay))
    if size > max_bytes:
        raise ValueError(f"it needs {size} bytes, more than max_replay_bytes")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"step{replay.step}-rank{replay.rank}.pt"
    partial = path.with_suffix(".partial")
    try:
        torch.save({"format": FORMAT, "version": FORMAT_VERSION, **_plain(replay)}, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def load_tensor_file(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} holds objects other than tensors and plain values, or is no torch file"
        ) from None
    except (RuntimeError, EOFError, KeyError, IndexError, ValueError, zipfile.BadZipFile):
        raise UsageError(f"{path} is truncated or is no torch file") from None


def load_replay(path: Path, device: torch.device) -> ReplayFile:
    stored = load_tensor_file(path)
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise UsageError(f"{path} is not a ds_guard replay file")
    if stored.get("version") != FORMAT_VERSION:
        raise UsageError(f"{path} has format version {stored.get('version')}; upgrade ds_guard to read it")
    try:
        fields = {field.name: stored[field.name] for field in dataclasses.fields(ReplayFile)}
        return ReplayFile(**{**fields, "calls": _calls_on(device, stored["calls"])})
    except (KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def _calls_on(device: torch.device, stored: Sequence[dict[str, Any]]) -> list[HeldCall]:
    calls = [HeldCall(**fields) for fields in stored]
    for call in calls:
        call.args, call.kwargs = map_tensors(lambda tensor: tensor.to(device), (call.args, call.kwargs))
    return calls
