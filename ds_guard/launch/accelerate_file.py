"""Reads the file that `accelerate launch --config_file` takes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ds_guard.config.document import Document
from ds_guard.config.values import INVALID, as_int

_MARKS = ("distributed_type", "compute_environment")


def is_accelerate_file(document: Document) -> bool:
    data = document.data
    if not isinstance(data, dict):
        return False
    if document.syntax == "yaml":
        # A program's own settings may name a config under this key. Accelerate's holds a block.
        has_block = "deepspeed_config" in data and not isinstance(data["deepspeed_config"], str)
        return has_block or any(mark in data for mark in _MARKS)
    return "distributed_type" in data and "zero_optimization" not in data


def deepspeed_block(document: Document) -> dict[Any, Any]:
    """The `deepspeed_config` block, if the file launches DeepSpeed."""
    if not is_accelerate_file(document) or document.data.get("distributed_type") != "DEEPSPEED":
        return {}
    block = document.data.get("deepspeed_config")
    return block if isinstance(block, dict) else {}


def named_file(document: Document) -> str | None:
    name = deepspeed_block(document).get("deepspeed_config_file")
    return None if name is None or name == "none" else str(name)


def find_deepspeed_file(document: Document) -> Path | None:
    """Accelerate looks in the directory of the launch: here, or likely beside or above its own file."""
    name = named_file(document)
    if name is None:
        return None
    directories = [Path()]
    for directory in Path(os.path.abspath(document.name)).parents:
        directories.append(directory if os.path.isabs(document.name) else Path(os.path.relpath(directory)))
        if os.path.exists(directory / ".git"):
            break
    return next((directory / name for directory in directories if os.path.isfile(directory / name)), None)


def splits_sequences(document: Document) -> bool:
    """Return whether the file asks for sequence parallelism. Accelerate then sets train_batch_size itself."""
    parallelism = document.data.get("parallelism_config") if isinstance(document.data, dict) else None
    return isinstance(parallelism, dict) and parallelism.get("parallelism_config_sp_size", 1) != 1


def world_size_for_config(document: Document, world_size: int | None) -> int | None:
    """Return the world size to lint the file's config with, or None if its batch sizes need fit none."""
    size = world_size or as_int(document.data.get("num_processes"))
    return size if size is not INVALID and size >= 1 and not splits_sequences(document) else None
