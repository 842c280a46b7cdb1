"""Measures many tensors at once. This is all that differs between a CPU and an accelerator."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from ds_guard.runtime.adapters import foreach
from ds_guard.runtime.tensors.stats import (
    REDUCIBLE,
    TensorStats,
    absmax,
    is_finite,
    stored_values,
    tensor_stats,
)

FUSED_KERNEL_VARIABLE = "DS_GUARD_FUSED_KERNEL"
"""Set to 1, it lets tests take the accelerator's path on a CPU."""
# Before torch 2.9 a fused call overflows its index within one tensor of 2**31 values.
_MAX_FUSED_VALUES = 2**30
_MAX_JOINED_VALUES = 2**20


class FusedKernel:
    """For accelerators, where launches and host syncs are the cost: it makes few, and never reads a value."""

    bucket_values = 2**24
    """The most gradient values that are worth holding for one call."""

    def absmax_each(self, tensors: Sequence[Tensor]) -> Tensor:
        """A vector of each tensor's largest magnitude, which is non-finite if any of its values is."""
        results = list(tensors)
        groups: dict[tuple[torch.dtype, torch.device], list[int]] = defaultdict(list)
        for place, tensor in enumerate(tensors):
            if _is_plain(tensor) and 0 < tensor.numel() <= _MAX_FUSED_VALUES:
                groups[tensor.dtype, tensor.device].append(place)
            else:
                results[place] = absmax(tensor)
        for places in groups.values():
            largest = foreach.norms([tensors[place] for place in places], math.inf)
            for place, value in zip(places, largest, strict=True):
                results[place] = value
        return _stacked(results)

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """The joint norm. It is non-finite if any value is, or if the squares overflow."""
        groups: dict[tuple[torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            values = tensor if _is_plain(tensor) else stored_values(tensor)
            is_huge = values.numel() > _MAX_FUSED_VALUES
            pieces = stored_values(values).reshape(-1).split(_MAX_FUSED_VALUES) if is_huge else (values,)
            groups[values.dtype, values.device] += pieces
        norms: list[Tensor] = []
        for (dtype, _), group in groups.items():
            # A healthy fp16 gradient often has a norm that fp16 cannot hold.
            norms += foreach.norms(group, 2, torch.float32 if dtype is torch.float16 else None)
        total: Tensor = torch.linalg.vector_norm(_stacked(norms).float()) if norms else torch.zeros(())
        return total

    def count_faults(self, tensors: Sequence[Tensor], magnitudes: Tensor) -> dict[int, TensorStats]:
        """The counts of the non-finite tensors, by place, where finding them costs no sync."""
        return {}

    def may_be_non_finite(self, tensor: Tensor) -> bool:
        return True


class HostKernel(FusedKernel):
    """For CPUs, where reading a value is free, and a fused call is only a slow loop."""

    # Small enough that a gradient is still in the cache when it is measured.
    bucket_values = 2**16

    def absmax_each(self, tensors: Sequence[Tensor]) -> Tensor:
        sizes = [tensor.numel() for tensor in tensors]
        joined = _joined(tensors, sum(sizes)) if len(tensors) > 1 and all(sizes) else None
        if joined is None:
            return _stacked([absmax(tensor) for tensor in tensors])
        starts = numpy.cumsum([0, *sizes[:-1]])
        with numpy.errstate(invalid="ignore"):
            return torch.from_numpy(numpy.maximum.reduceat(joined.abs_().numpy(), starts))

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        joined = _joined(tensors, sum(map(Tensor.numel, tensors))) if len(tensors) > 1 else None
        total: Tensor = super().norm(tensors) if joined is None else torch.linalg.vector_norm(joined)
        return total

    def count_faults(self, tensors: Sequence[Tensor], magnitudes: Tensor) -> dict[int, TensorStats]:
        if math.isfinite(magnitudes.max()):
            return {}
        places = (~magnitudes.isfinite()).nonzero().flatten().tolist()
        return {place: tensor_stats(tensors[place]) for place in places}

    def may_be_non_finite(self, tensor: Tensor) -> bool:
        return not is_finite(tensor)


def kernel_for(device: torch.device, fused: bool | None = None) -> FusedKernel:
    if fused is None:
        fused = device.type != "cpu" or os.environ.get(FUSED_KERNEL_VARIABLE) == "1"
    return FusedKernel() if fused else HostKernel()


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.dtype in REDUCIBLE and tensor.layout is torch.strided


def _stacked(scalars: Sequence[Tensor]) -> Tensor:
    """Offload can leave some of them on the host."""
    devices = {scalar.device for scalar in scalars}
    if len(devices) > 1:
        device = next(device for device in devices if device.type != "cpu")
        scalars = [scalar.to(device, non_blocking=True) for scalar in scalars]
    return torch.stack(list(scalars))


def _joined(tensors: Sequence[Tensor], size: int) -> Tensor | None:
    """One copy of many small tensors, in fp32 or wider. None if they are too large or of unusual kinds."""
    if size > _MAX_JOINED_VALUES:
        return None
    try:
        joined = foreach.joined(tensors).detach()
    except RuntimeError:
        return None
    if not _is_plain(joined) or not joined.is_cpu:
        return None
    return joined if joined.dtype is torch.float64 else joined.float()
