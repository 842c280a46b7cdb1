"""Measures each local gradient before DeepSpeed reduces or frees it, so that a fault can be explained."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ds_guard.events.incident import TensorReport
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.optimizers import full_size
from ds_guard.runtime.adapters.passes import PassTracker
from ds_guard.runtime.callbacks import BackwardPass, Callback, Step
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.failures import log_failure
from ds_guard.runtime.observation.kernels import FusedKernel
from ds_guard.runtime.status import HostCopy
from ds_guard.runtime.tensors.stats import TensorStats, tensor_stats


@dataclass(frozen=True)
class Fault:
    """The first non-finite gradient of one parameter in a step."""

    micro_batch: int
    stats: TensorStats | None
    """None where the kernel cannot count, as on an accelerator."""


@dataclass
class _Bucket:
    """Gradients that were measured together."""

    micro_batch: int
    indices: Sequence[int]
    magnitudes: Tensor
    counts: dict[int, TensorStats]


class StepGradients:
    """The local gradients of one step, by parameter index. Values still carry the loss scale.

    Few steps are ever asked, so the work waits until then.
    """

    def __init__(self, buckets: Sequence[_Bucket] = (), magnitudes: HostCopy | None = None) -> None:
        self._buckets = buckets
        self._magnitudes = magnitudes
        self.fixed: set[int] = set()
        """Those whose fault is known not to reach the update."""

    def _by_bucket(self) -> Iterator[tuple[_Bucket, list[float]]]:
        values, start = self._magnitudes.vector.tolist() if self._magnitudes else [], 0
        for bucket in self._buckets:
            yield bucket, values[start : start + len(bucket.indices)]
            start += len(bucket.indices)

    @cached_property
    def absmax(self) -> dict[int, float]:
        """Of each parameter's finite gradients."""
        largest: dict[int, float] = {}
        for bucket, values in self._by_bucket():
            for index, value in zip(bucket.indices, values, strict=True):
                if largest.get(index, -1.0) < value < math.inf:
                    largest[index] = value
        return largest

    @cached_property
    def faults(self) -> dict[int, Fault]:
        """In the order in which they arose."""
        faults: dict[int, Fault] = {}
        for bucket, values in self._by_bucket():
            for place, index in enumerate(bucket.indices):
                if not values[place] < math.inf:
                    faults.setdefault(index, Fault(bucket.micro_batch, bucket.counts.get(place)))
        return faults

    @property
    def unfixed_faults(self) -> dict[int, Fault]:
        return {index: fault for index, fault in self.faults.items() if index not in self.fixed}


class GradientWatch(Callback):
    """Measures gradients a bucket at a time. A subclass gets hold of them."""

    def __init__(self, adapter: EngineAdapter, passes: PassTracker, kernel: FusedKernel) -> None:
        named = list(adapter.engine.module.named_parameters())
        self.names: list[str] = [name for name, _ in named]
        self.parameters: list[Tensor] = [parameter for _, parameter in named]
        self._adapter = adapter
        self._passes = passes
        self._kernel = kernel
        self._last_healthy = StepGradients(), 1.0

    def last_healthy_reports(self) -> list[TensorReport]:
        gradients, scale = self._last_healthy
        return [
            TensorReport(
                name=self.names[index],
                rank=own_rank(),
                nan=0,
                inf=0,
                numel=full_size(self.parameters[index]),
                finite_absmax=absmax / scale,
            )
            for index, absmax in sorted(gradients.absmax.items(), key=lambda item: -item[1])
        ]

    def before_update(self, step: Step) -> None:
        step.gradients = StepGradients()
        if buckets := [bucket for backward in step.passes for bucket in backward.notes(_Bucket)]:
            magnitudes = buckets[0].magnitudes
            if len(buckets) > 1:
                magnitudes = torch.cat([bucket.magnitudes.to(magnitudes.device) for bucket in buckets])
            step.gradients = StepGradients(buckets, step.fetch(magnitudes))
            step.reading.absmax = magnitudes.max()

    def after_update(self, step: Step) -> None:
        if step.incident is None:
            self._last_healthy = step.gradients, step.scale

    def _has_measured(self, backward: BackwardPass) -> bool:
        return bool(backward.notes(_Bucket))

    def _measure(self, backward: BackwardPass, indices: Sequence[int], gradients: Sequence[Tensor]) -> None:
        try:
            if gradients:
                magnitudes = self._kernel.absmax_each(gradients).data
                counts = _count_faults(gradients, magnitudes) if self._kernel.reads_are_free else {}
                backward.note(_Bucket(backward.micro_batch, indices, magnitudes, counts))
        except Exception as error:
            log_failure("measuring gradients", error)


def _count_faults(gradients: Sequence[Tensor], magnitudes: Tensor) -> dict[int, TensorStats]:
    values = magnitudes.tolist()
    if math.isfinite(sum(values)):
        return {}
    return {
        place: tensor_stats(gradients[place])
        for place, value in enumerate(values)
        if not math.isfinite(value)
    }
