"""Measures many tensors at once. This is all that differs between a CPU and an accelerator."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ds_guard.runtime.adapters import foreach
from ds_guard.runtime.tensors.stats import (
    REDUCIBLE,
    absmax,
    stored_values,
)

FUSED_KERNEL_VARIABLE = "DS_GUARD_FUSED_KERNEL"
"""Set to 1, it lets tests take the accelerator's path on a CPU."""
# Before torch 2.9 a fused call overflows its index within one tensor of 2**31 values.
_MAX_FUSED_VALUES = 2**30
_MAX_STACKED_VALUES = 2**20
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


class _Stacking:
    """How to stack a list of tensors by shape."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        groups: dict[torch.Size, list[int]] = defaultdict(list)
        for place, tensor in enumerate(tensors):
            groups[tensor.shape].append(place)
        self._groups = groups
        self.list_order = torch.tensor([place for group in groups.values() for place in group]).argsort()
        size = sum(tensor.numel() for tensor in tensors)
        self.pays = 2 * len(groups) <= len(tensors) and size <= _MAX_STACKED_VALUES

    def rows(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A matrix for each shape, with a row for each tensor. Raises if the tensors are of other kinds."""
        stacks = [torch.stack([tensors[place] for place in group]) for group in self._groups.values()]
        if any(
            not _is_plain(one) or one.shape[1:] != shape
            for one, shape in zip(stacks, self._groups, strict=True)
        ):
            raise RuntimeError("the tensors cannot be stacked as planned")
        return [stack.view(len(stack), -1) for stack in stacks]


class HostKernel(FusedKernel):
    """For CPUs, where reading a value is free, and a fused call is only a slow loop."""

    # Small enough that a gradient is still in the cache when it is measured.
    bucket_values = 2**16
    reads_are_free = True

    def __init__(self) -> None:
        self._stackings: dict[tuple[int, torch.Size, torch.Size], _Stacking] = {}

    def absmax_each(self, tensors: Sequence[Tensor]) -> Tensor:
        def of_stacks(stacking: _Stacking) -> Tensor:
            return torch.cat([rows.abs_().amax(1) for rows in stacking.rows(tensors)])[stacking.list_order]

        largest = self._by_stacking(tensors, of_stacks)
        return _stacked([absmax(tensor) for tensor in tensors]) if largest is None else largest

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        def of_stacks(stacking: _Stacking) -> Tensor:
            norms = (torch.linalg.vector_norm(rows.float()).item() for rows in stacking.rows(tensors))
            return torch.scalar_tensor(math.hypot(*norms), dtype=torch.float64)

        total = self._by_stacking(tensors, of_stacks)
        return super().norm(tensors) if total is None else total

    def _by_stacking(
        self, tensors: Sequence[Tensor], measure: Callable[[_Stacking], Tensor]
    ) -> Tensor | None:
        """A call for each small tensor costs more than copying it. The same lists come at every step."""
        if len(tensors) < 2:
            return None
        key = len(tensors), tensors[0].shape, tensors[-1].shape
        if key not in self._stackings:
            if len(self._stackings) >= _MAX_STACKINGS:
                self._stackings.clear()
            self._stackings[key] = _Stacking(tensors)
        try:
            return measure(self._stackings[key]) if self._stackings[key].pays else None
        except (RuntimeError, IndexError):
            del self._stackings[key]
            return None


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
