"""Counts the cores that this process may use."""

from __future__ import annotations

import os


def usable_cores() -> int:
    """Return the size of the process's affinity, which `taskset` and Slurm narrow."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
