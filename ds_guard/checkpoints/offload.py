"""Checks that a tag has the files that ZeRO-3 copies from NVMe, which it does after all others."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.description import RankFiles
from ds_guard.checkpoints.floats import FORMATS
from ds_guard.checkpoints.layout import OFFLOAD_FOLDER, Checkpoint
from ds_guard.checkpoints.pickles import Tensor, find_tensors
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.shards import open_shard


def offload_problems(checkpoint: Checkpoint) -> Iterator[Problem]:
    """The files hold bare values and no checksum, so a tag with them is at best unverified."""
    facts, tag = checkpoint.description, checkpoint.state_dir
    device = facts.setting("zero_optimization", "offload_optimizer", "device")
    is_configured = device == "nvme" and facts.setting("zero_optimization", "stage") == 3
    if tag is None or not (is_configured or (tag / OFFLOAD_FOLDER).is_dir()):
        return
    for files in checkpoint.rank_files:
        with contextlib.suppress(Exception):  # the scan says what is wrong with the rank's own files
            yield from list(_problems_of_rank(checkpoint, tag, files))
    message = "the optimizer's state was on NVMe, and its values are not read"
    yield Problem(kind="unverified", file=checkpoint.name_of(tag / OFFLOAD_FOLDER), message=message)


def _problems_of_rank(checkpoint: Checkpoint, tag: Path, files: RankFiles) -> Iterator[Problem]:
    state = _root(tag / str(files.optimizer))["optimizer_state_dict"]
    flats = state["fp32_flat_groups"]
    moments = [value for group in state["optimizer_state_dict"]["state"].values() for value in group.values()]
    # A tensor on NVMe is saved empty, with the name of its file: "0_7" for weights, "exp_avg-0_7" for state.
    kinds: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for value in [*flats, *moments]:
        for _, tensor in find_tensors(value):
            if not tensor.numel and (name := _swap_name(value)):
                kinds[name.rpartition("-")[0]][f"{name}.tensor.swp"] = tensor
    shapes = [
        size.arguments[0] for group in _root(tag / files.model)["param_shapes"] for size in group.values()
    ]
    share = sum(-(-math.prod(shape) // checkpoint.description.data_parallel) for shape in shapes)
    on_nvme = share - sum(tensor.numel for _, tensor in find_tensors(flats))
    folders = _folders_of_rank(checkpoint, tag, files)
    for tensors in kinds.values():
        found = {name: [place / name for place in folders if (place / name).exists()] for name in tensors}
        for name in (name for name, paths in found.items() if not paths):
            yield Problem(kind="missing", file=checkpoint.name_of(folders[0] / name))
        if all(found.values()) and len(tensors) == len(kinds.get("", ())):
            paths = [max(paths, key=_size) for paths in found.values()]
            width = min(FORMATS[tensor.dtype].width for tensor in tensors.values())
            if (lacking := on_nvme * width - sum(map(_size, paths))) > 0:
                last = max(paths, key=lambda path: path.stat().st_ctime_ns)
                yield Problem(
                    kind="truncated", file=checkpoint.name_of(last), message=f"it lacks {lacking} bytes"
                )


def _folders_of_rank(checkpoint: Checkpoint, tag: Path, files: RankFiles) -> list[Path]:
    """Where its files may be. No file states whether a folder's number is a global or a local rank."""
    base, facts = tag / OFFLOAD_FOLDER, checkpoint.description
    if any(base.glob("*.swp")):  # before 0.18, ranks have no folders
        return [base]
    if facts.model_parallel == 1 and not facts.is_node_local:
        return [base / f"rank{files.data_rank:02d}"]
    return sorted(base.glob("rank*")) or [base]


def _swap_name(tensor: Any) -> str | None:
    attributes = tensor.arguments[-1]
    return attributes.get("ds_id") if isinstance(attributes, dict) else None


def _size(path: Path) -> int:
    return path.stat().st_size


def _root(path: Path) -> Any:
    with open_shard(path) as shard:
        return shard.root
