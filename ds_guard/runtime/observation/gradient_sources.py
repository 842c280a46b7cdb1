"""The two ways to get at local gradients: as DeepSpeed is about to reduce them, or through hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ds_guard.runtime.adapters import autograd, replaying
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.optimizers import full_size
from ds_guard.runtime.adapters.passes import PassTracker
from ds_guard.runtime.callbacks import BackwardPass, ForwardCall
from ds_guard.runtime.observation.gradients import GradientWatch
from ds_guard.runtime.observation.kernels import FusedKernel


def watch_gradients(adapter: EngineAdapter, passes: PassTracker, kernel: FusedKernel) -> GradientWatch:
    kind = ReductionWatch if adapter.reduces_each_pass_in_view else HookWatch
    return kind(adapter, passes, kernel)


class ReductionWatch(GradientWatch):
    """Measures DeepSpeed's own buckets, so it holds nothing and runs no code for a single tensor."""

    def before_reduction(self) -> None:
        if (backward := self._passes.reducing()) is not None:
            with self._adapter.optimizer.reduction_stream():
                self._measure(backward, *self._adapter.optimizer.about_to_be_reduced())

    def after_backward(self, backward: BackwardPass) -> None:
        # The loop has put the reduction off, as under `no_sync`.
        if backward.accumulates and not self._has_measured(backward):
            self._measure(backward, *self._adapter.optimizer.accumulated())


class HookWatch(GradientWatch):
    """A hook on each parameter puts its gradient in a bucket, before autograd adds it to earlier ones."""

    def __init__(self, adapter: EngineAdapter, passes: PassTracker, kernel: FusedKernel) -> None:
        super().__init__(adapter, passes, kernel)
        self._capacity = min(kernel.bucket_values, adapter.bucket_size)
        self._held: list[tuple[int, Tensor]] = []
        self._room = 0
        """Values that still fit in the bucket; 0 while none is open."""
        self._pass: BackwardPass | None = None
        self._unhooked = [index for index, p in enumerate(self.parameters) if full_size(p)]
        self._handles: list[Any] = []
        self._hook_tables: list[dict[int, Any]] = []
        self._update_hooks()

    def before_forward(self, call: ForwardCall) -> None:
        self._update_hooks()

    def before_backward(self, backward: BackwardPass) -> None:
        self._update_hooks()

    def before_reduction(self) -> None:
        if self._adapter.optimizer.reduces_in_place:
            self._close_bucket()

    def after_backward(self, backward: BackwardPass) -> None:
        self._close_bucket()
        self._pass = None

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
            if not is_compiling() and gradient is not None and (backward := self._running_pass()):
                self._measure(backward, [index], [gradient.data])

        return hold if size <= self._capacity else measure

    def _running_pass(self) -> BackwardPass | None:
        return None if replaying.is_replaying else self._passes.accumulating()

    def _open_bucket(self) -> bool:
        self._close_bucket()
        self._pass = self._running_pass()
        if self._pass is not None:
            # The engine reduces in place once autograd is done, before it returns.
            autograd.at_end_of_backward(self._close_bucket)
            self._room = self._capacity
        return self._pass is not None

    def _close_bucket(self) -> None:
        held, self._held, self._room = self._held, [], 0
        if held and self._pass is not None:
            self._measure(self._pass, *zip(*held, strict=True))
