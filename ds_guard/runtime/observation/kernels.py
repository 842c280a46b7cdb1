"""Measures many tensors at once. This is all that differs between a CPU and an accelerator."""

from __future__ import annotations

import math
import operator
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ds_guard.runtime.adapters import foreach
from ds_guard.runtime.tensors.stats import (
    REDUCIBLE,
    absmax,
    extremes,
    stored_values,
)

FUSED_KERNEL_VARIABLE = "DS_GUARD_FUSED_KERNEL"
"""Set to 1, it lets tests take the accelerator's path on a CPU."""
# A fused call takes a launch for every 21 million values, so a larger tensor is quicker on its own. Before
# torch 2.9 it also overflows its index within one tensor of 2**31 values.
_MAX_FUSED_VALUES = 2**26
# A healthy fp16 gradient often has a norm that fp16 cannot hold.
_NORM_DTYPES = {torch.float16: torch.float32}
_MAX_STACKED_VALUES = 2**12
_MAX_STACKINGS = 1024


class FusedKernel:
    """For accelerators, where launches and host syncs are the cost: it makes few, and never reads a value."""

    bucket_values = 2**24
    """The most gradient values that are worth holding for one call."""
    reads_are_free = False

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

    def norm(self, tensors: Sequence[Tensor]) -> float | Tensor:
        """The joint norm. It is non-finite if any value is, or if the squares overflow."""
        groups: dict[tuple[torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
        norms: list[Tensor] = []
        for tensor in tensors:
            values = tensor if _is_plain(tensor) else stored_values(tensor)
            if values.numel() <= _MAX_FUSED_VALUES:
                groups[values.dtype, values.device].append(values)
            else:
                norms.append(torch.linalg.vector_norm(values, dtype=_NORM_DTYPES.get(values.dtype)))
        for (dtype, _), group in groups.items():
            norms += foreach.norms(group, 2, _NORM_DTYPES.get(dtype))
        total: float | Tensor = torch.linalg.vector_norm(_stacked(norms).data.float()) if norms else 0.0
        return total


class _Stacking:
    """Which of a list's tensors are small, and share their shape with others."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        groups: dict[torch.Size, list[int]] = defaultdict(list)
        for place, tensor in enumerate(tensors):
            groups[tensor.shape].append(place)
        groups = {
            shape: places
            for shape, places in groups.items()
            if len(places) > 2 and 0 < shape.numel() <= _MAX_STACKED_VALUES
        }
        stacked = [place for places in groups.values() for place in places]
        self._pickers = {shape: operator.itemgetter(*places) for shape, places in groups.items()}
        self.others = sorted(set(range(len(tensors))).difference(stacked))
        self.list_order = torch.tensor(stacked + self.others).argsort()

    def matrices(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        """One for each shape, with a row for each tensor. Raises if the tensors are not as planned."""
        for shape, pick in self._pickers.items():
            stack = torch.stack(pick(tensors))
            if stack.shape[1:] != shape or not _is_plain(stack):
                raise RuntimeError("the tensors cannot be stacked as planned")
            yield stack.flatten(1) if shape else stack.unsqueeze(1)


class HostKernel(FusedKernel):
    """For CPUs, where reading a value is free, and a fused call is only a slow loop.

    A call for each small tensor would cost more than copying it, so those are stacked.
    """

    # Small enough that a gradient is still in the cache when it is measured.
    bucket_values = 2**16
    reads_are_free = True

    def __init__(self) -> None:
        self._stackings: dict[tuple[int, torch.Size, torch.Size], _Stacking] = {}

    def absmax_each(self, tensors: Sequence[Tensor]) -> Tensor:
        try:
            stacking = self._stacking_for(tensors)
            parts = [rows.abs_().amax(1) for rows in stacking.matrices(tensors)]
        except RuntimeError:
            self._stackings.clear()
            return _absmax_one_by_one(tensors)
        if stacking.others:
            parts.append(_absmax_one_by_one([tensors[place] for place in stacking.others]))
        return torch.cat(parts).index_select(0, stacking.list_order)

    def norm(self, tensors: Sequence[Tensor]) -> float | Tensor:
        try:
            stacking = self._stacking_for(tensors)
            norms = [torch.linalg.vector_norm(rows.float()).item() for rows in stacking.matrices(tensors)]
        except RuntimeError:
            self._stackings.clear()
            return super().norm(tensors)
        others = [tensors[place] for place in stacking.others]
        return math.hypot(*norms, super().norm(others) if others else 0.0)

    def _stacking_for(self, tensors: Sequence[Tensor]) -> _Stacking:
        """The same lists come at every step."""
        key = len(tensors), tensors[0].shape, tensors[-1].shape
        if key not in self._stackings:
            if len(self._stackings) >= _MAX_STACKINGS:
                self._stackings.clear()
            self._stackings[key] = _Stacking(tensors)
        return self._stackings[key]


def _absmax_one_by_one(tensors: Sequence[Tensor]) -> Tensor:
    bounds = [(low.item(), high.item()) for low, high in map(extremes, tensors)]
    return torch.tensor([max(high, -low) for low, high in bounds], dtype=torch.float64)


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
