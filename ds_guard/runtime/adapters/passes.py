"""Tells which backward passes left gradients for the next update."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ds_guard.runtime.adapters import autograd
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.callbacks import BackwardPass

# An engine that never steps must not grow for ever. The reduced gradient still shows older faults.
_MAX_PASSES = 1024


class PassTracker:
    """A pass shows itself by `engine.backward`, or else by reaching the model's outputs or parameters."""

    def __init__(self, adapter: EngineAdapter, notify: Callable[[str, BackwardPass], None]) -> None:
        self._adapter = adapter
        self._notify = notify
        self._passes: list[BackwardPass] = []
        self._running: BackwardPass | None = None
        self._began_without_gradients = False
        self._announced_loss: Tensor | None = None

    def announce(self, loss: Any) -> None:
        """The loss of a `backward()` that is about to bypass the engine."""
        self._announced_loss = self._share_of(loss, averaged=True)

    def begin_in_engine(self, loss: Any, averaged: bool) -> None:
        self.finish()
        self._begin(self._share_of(loss, averaged), through_engine=True)
        self._count()

    def running(self, model_loss: Tensor | None = None) -> BackwardPass:
        """For hooks: the pass that they run in."""
        if self._running is None:
            self._begin(self._announced_loss, through_engine=False)
            autograd.at_end_of_backward(self.finish)
        assert self._running is not None
        if self._running.loss is None and not self._running.through_engine:
            self._running.loss = self._share_of(model_loss, averaged=True)
        return self._running

    def accumulating(self) -> BackwardPass | None:
        """For a parameter's hook: the pass that it runs in, unless that is `torch.autograd.grad`."""
        if self._running is None or not self._running.accumulates:
            if not autograd.is_accumulating():
                return None
            self.running()
            self._count()
        return self._running

    def reducing(self) -> BackwardPass | None:
        """For a reduction: the pass whose gradients it takes, unless it comes later."""
        if self._running is None and not autograd.is_in_backward():
            return None
        if not self.running().accumulates:
            self._count()
        return self._running

    def finish(self) -> None:
        """Also ends a pass that an error has cut short."""
        if (finished := self._running) is None:
            return
        if self._began_without_gradients and not finished.accumulates and not self._has_no_gradients():
            self._count()
        self._running = None
        self._notify("after_backward", finished)

    def take(self) -> list[BackwardPass]:
        """End the step."""
        self.finish()
        self._forget_dropped()
        passes, self._passes = self._passes, []
        return passes

    def _begin(self, loss: Tensor | None, through_engine: bool) -> None:
        self._forget_dropped()
        self._began_without_gradients = not through_engine and self._has_no_gradients()
        micro_batch = self._passes[-1].micro_batch + 1 if self._passes else 1
        self._running = BackwardPass(micro_batch, through_engine, loss)
        self._notify("before_backward", self._running)

    def _count(self) -> None:
        assert self._running is not None
        self._running.accumulates, self._announced_loss = True, None
        self._passes.append(self._running)
        del self._passes[: -max(_MAX_PASSES, self._adapter.accumulation_steps)]

    def _forget_dropped(self) -> None:
        """The loop may have thrown away the gradients of its passes so far, as `zero_grad` does."""
        if self._passes and self._has_no_gradients():
            self._passes = []

    def _has_no_gradients(self) -> bool:
        return self._adapter.optimizer.is_known_empty()

    def _share_of(self, loss: Any, averaged: bool) -> Tensor | None:
        """A new tensor, since the next run of a CUDA graph overwrites the loss that it returned."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            return None
        value = loss.detach().reshape(()) if loss.ndim else loss.detach()
        return value.float() / (self._adapter.accumulation_steps if averaged else 1)
