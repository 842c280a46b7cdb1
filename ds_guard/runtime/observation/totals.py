"""Reads a step's totals: its loss, its loss scale, and the gradient that is about to be applied."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ds_guard.runtime.adapters.autograd import has_foreign_hooks
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.modules import has_backward_hooks
from ds_guard.runtime.callbacks import Callback, Step
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.observation.kernels import FusedKernel


class LossReader(Callback):
    """Adds up the losses of the step's passes."""

    def __init__(self, adapter: EngineAdapter) -> None:
        self._adapter = adapter

    def before_update(self, step: Step) -> None:
        step.reading.scale = self._adapter.scale.current()
        if (loss := self._loss(step)) is not None:
            step.reading.loss, step.reading.has_loss = loss, 1.0

    def _loss(self, step: Step) -> Tensor | None:
        if self._adapter.is_pipeline:
            return self._adapter.pipeline_loss()
        losses = [backward.loss for backward in step.passes if backward.loss is not None]
        return torch.stack(losses).sum() if len(losses) > 1 else next(iter(losses), None)


class ReducedGradientReader(Callback):
    """Takes the norm of this rank's part. That decides the step, and makes DeepSpeed's own scan needless."""

    def __init__(self, adapter: EngineAdapter, kernel: FusedKernel, parameters: Sequence[Tensor]) -> None:
        self._adapter = adapter
        self._parameters = parameters
        self._kernel = kernel

    def before_update(self, step: Step) -> None:
        adapter = self._adapter
        if adapter.shows_reduced_gradient:
            tensors = adapter.optimizer.same_norm()
            step.reading.reduced_norm = self._kernel.norm(tensors) if tensors else 0.0
            step.reading.knows_overflow_scan = float(adapter.overflow_scan.is_known())

    def examine(self, step: Step) -> None:
        """After a non-finite reading, look at the values, and at which local faults they still hold."""
        if not step.status.needs_exact_check:
            return
        optimizer, gradients = self._adapter.optimizer, step.gradients
        is_bad = bool(gradients.faults)
        with never_failing("reading the reduced gradient"), torch.no_grad():
            if optimizer.partitioned:
                is_bad = any(self._non_finite(optimizer.reduced()))
            else:
                pairs = optimizer.named_reduced()
                flags = self._non_finite([gradient for _, gradient in pairs])
                bad = {id(parameter) for (parameter, _), flag in zip(pairs, flags, strict=True) if flag}
                gradients.fixed = {
                    index for index in gradients.faults if id(self._parameters[index]) not in bad
                }
                is_bad = bool(bad)
        answers = self._adapter.ranks.gather_numbers(
            [is_bad, bool(gradients.unfixed_faults), self._is_hooked()]
        )
        reduced, local, hooked = (
            [rank for rank, flags in answers.items() if flags[place]] for place in range(3)
        )
        step.status.settle(reduced_ranks=reduced, gradient_ranks=local, hooked_ranks=hooked)

    def _is_hooked(self) -> bool:
        modules = self._adapter.engine.module.modules()
        return any(map(has_foreign_hooks, self._parameters)) or any(map(has_backward_hooks, modules))

    def _non_finite(self, tensors: Sequence[Tensor]) -> list[bool]:
        return (~self._kernel.absmax_each(tensors).isfinite()).tolist() if tensors else []
