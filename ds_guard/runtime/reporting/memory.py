"""This rank's peak memory, read from counters on the host."""

from __future__ import annotations

import resource
import sys

import psutil
import torch

from ds_guard.events.models import MemoryUse


def memory_use(device: torch.device) -> MemoryUse | None:
    """None for a device that keeps no such counters."""
    if device.type == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return MemoryUse(device="host", peak=peak, capacity=psutil.virtual_memory().total)
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "max_memory_reserved"):
        return None
    card = module.get_device_properties(device)
    return MemoryUse(
        device=card.name,
        peak=module.max_memory_allocated(device),
        reserved=module.max_memory_reserved(device),
        capacity=card.total_memory,
    )
