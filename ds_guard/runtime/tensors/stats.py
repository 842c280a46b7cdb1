"""Counts and ranges of tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

FP16_MAX = torch.finfo(torch.float16).max
SMALL_TENSOR_BYTES = 2**20
"""Up to this size, a tensor is copied without asking whether it will change."""
# Counting needs temporaries, and memory is scarcest in the middle of a backward pass.
_CHUNK = 2**24
REDUCIBLE = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


@dataclass(frozen=True)
class TensorStats:
    """How much of a tensor is non-finite."""

    nan: int
    inf: int
    numel: int
    finite_absmax: float
    """The largest finite magnitude; 0 when nothing is finite."""


def tensor_stats(tensor: Tensor) -> TensorStats:
    """Count a tensor's NaN and inf values and find its largest finite magnitude."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor_stats takes a tensor, not {type(tensor).__name__}")
    values = stored_values(tensor.detach())
    nan = inf = 0
    largest = 0.0
    for chunk in values.reshape(-1).split(_CHUNK) if values.numel() else ():
        nans, infs, absmax = device_counts(chunk if chunk.is_floating_point() else chunk.double()).tolist()
        nan, inf, largest = nan + int(nans), inf + int(infs), max(largest, absmax)
    return TensorStats(nan, inf, tensor.numel(), largest)


def device_counts(values: Tensor) -> Tensor:
    """NaN count, inf count and finite absmax of a non-empty dense tensor, without a host sync."""
    absmax = values.nan_to_num(0.0, 0.0, 0.0).abs_().max()
    wide = torch.float64 if values.is_cpu or values.is_cuda else torch.float32
    return torch.stack([values.isnan().sum().to(wide), values.isinf().sum().to(wide), absmax.to(wide)])


def stored_values(tensor: Tensor) -> Tensor:
    """The values that a tensor stores, as a real, dense tensor that reductions read in memory order."""
    if type(tensor) is not Tensor and hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.layout is not torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    if tensor.dtype not in REDUCIBLE:
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        elif tensor.is_floating_point():
            tensor = tensor.float()
    if not tensor.is_contiguous():
        # Weight gradients often arrive transposed, which makes a reduction ten times slower.
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor


def storage_of(tensor: Tensor) -> StorageWeakRef:
    """Views and tensors saved for backward are new objects, but they share this."""
    values = tensor if tensor.layout is torch.strided else stored_values(tensor)
    return StorageWeakRef(values.untyped_storage())


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Minimum and maximum, left on the device. Both are NaN if any value is."""
    values = stored_values(tensor.detach() if tensor.requires_grad else tensor)
    if not values.numel():
        return values.new_zeros(()), values.new_zeros(())
    low, high = values.aminmax()
    return low, high


def absmax(tensor: Tensor) -> Tensor:
    """The largest magnitude, left on the device; non-finite if any value is."""
    low, high = extremes(tensor)
    return torch.maximum(-low, high)


def have_same_values(left: Tensor, right: Tensor) -> bool:
    """NaN counts as equal to NaN."""
    return torch.equal(left, right) or bool(((left == right) | (left.isnan() & right.isnan())).all())


def is_finite(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex()) or math.isfinite(absmax(tensor).item())
