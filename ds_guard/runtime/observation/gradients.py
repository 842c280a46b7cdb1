"""Measures each local gradient before DeepSpeed reduces or frees it, so that a fault can be explained."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ds_guard.events.incident import TensorReport
from ds_guard.runtime.adapters import autograd, replaying
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.optimizers import full_size
from ds_guard.runtime.adapters.passes import PassTracker
from ds_guard.runtime.callbacks import BackwardPass, Callback, ForwardCall, Step
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.failures import log_failure
from ds_guard.runtime.status import HostCopy
from ds_guard.runtime.tensors.kernels import FusedKernel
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
    """What the hooks saw in one step, by parameter index. Values still carry the loss scale.

    Few steps are ever asked, so the work waits until then.
    """

    def __init__(self, buckets: Sequence[_Bucket] = (), magnitudes: HostCopy | None = None) -> None:
        self._buckets = buckets
        self._magnitudes = magnitudes
        self.mended: set[int] = set()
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
    def unmended_faults(self) -> dict[int, Fault]:
        return {index: fault for index, fault in self.faults.items() if index not in self.mended}


class GradientWatch(Callback):
    """A hook on each parameter puts its gradient in a bucket, and one call measures each bucket."""

    def __init__(self, adapter: EngineAdapter, passes: PassTracker, kernel: FusedKernel) -> None:
        named = list(adapter.engine.module.named_parameters())
        self.names: list[str] = [name for name, _ in named]
        self.parameters: list[Tensor] = [parameter for _, parameter in named]
        self._passes = passes
        self._kernel = kernel
        self._capacity = min(kernel.bucket_values, adapter.bucket_size)
        self._held: list[tuple[int, Tensor]] = []
        self._room = 0
        """Values that still fit in the bucket; 0 while none is open."""
        self._pass: BackwardPass | None = None
        self._unhooked = [index for index, p in enumerate(self.parameters) if full_size(p)]
        self._handles: list[Any] = []
        self._hook_tables: list[dict[int, Any]] = []
        self._last_healthy = StepGradients(), 1.0
        self._update_hooks()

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

    def before_forward(self, call: ForwardCall) -> None:
        self._update_hooks()

    def before_backward(self, backward: BackwardPass) -> None:
        self._update_hooks()

    def before_reduction(self) -> None:
        self._close_bucket()

    def after_backward(self, backward: BackwardPass) -> None:
        self._close_bucket()
        self._pass = None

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

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _update_hooks(self) -> None:
        """Hook parameters that were unfrozen, and move behind later hooks, to see what those return."""
        if fresh := {index for index in self._unhooked if self.parameters[index].requires_grad}:
            self._unhooked = [index for index in self._unhooked if index not in fresh]
            for index in fresh:
                self._handles.append(self.parameters[index].register_hook(self._hook_for(index)))
                self._hook_tables.append(self._handles[-1].hooks_dict_ref())
        if sum(map(len, self._hook_tables)) != len(self._hook_tables):
            for handle, table in zip(self._handles, self._hook_tables, strict=True):
                if len(table) > 1 and handle.id in table:
                    table[handle.id] = table.pop(handle.id)

    def _hook_for(self, index: int) -> Callable[[Tensor | None], None]:
        size, is_compiling = full_size(self.parameters[index]), torch.compiler.is_compiling

        def hold(gradient: Tensor | None) -> None:
            if not is_compiling() and gradient is not None and (size <= self._room or self._open_bucket()):
                # Autograd copies a gradient that someone holds, but not one whose memory is merely shared.
                self._held.append((index, gradient.data))
                self._room -= size

        def measure(gradient: Tensor | None) -> None:
            if not is_compiling() and gradient is not None and self._join_pass():
                self._measure([(index, gradient)])

        return hold if size <= self._capacity else measure

    def _join_pass(self) -> bool:
        self._pass = None if replaying.is_replaying else self._passes.accumulating()
        return self._pass is not None

    def _open_bucket(self) -> bool:
        self._close_bucket()
        if not self._join_pass():
            return False
        # The engine reduces in place once autograd is done, before it returns.
        autograd.at_end_of_backward(self._close_bucket)
        self._room = self._capacity
        return True

    def _close_bucket(self) -> None:
        held, self._held, self._room = self._held, [], 0
        if held:
            self._measure(held)

    def _measure(self, held: list[tuple[int, Tensor]]) -> None:
        try:
            assert self._pass is not None
            indices, gradients = zip(*held, strict=True)
            magnitudes = self._kernel.absmax_each(gradients)
            counts = _count_faults(gradients, magnitudes) if self._kernel.reads_are_free else {}
            self._pass.note(_Bucket(self._pass.micro_batch, indices, magnitudes, counts))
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
