"""Measures how near a model's fp16 activations come to overflowing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.modules import AfterCall, uncompiled_modules, watch_calls
from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.callbacks import Callback, ForwardCall, Step
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.status import HostCopy
from ds_guard.runtime.tensors.stats import FP16_MAX, absmax
from ds_guard.runtime.tensors.trees import tensors_in

_SAMPLE_EVERY = 20


class ActivationSampler(Callback):
    """Measures module outputs in one forward call out of every few steps, on the device."""

    def __init__(self, adapter: EngineAdapter) -> None:
        self._adapter = adapter
        self._engine = adapter.engine
        self._patches = Patches()
        self._sampled: list[tuple[str, Tensor]] = []
        self._names: list[str] = []
        self._sizes: HostCopy | None = None

    def largest_module(self) -> str | None:
        """The one with the largest output in the step that has just ended, if it was sampled."""
        sizes = self._sizes.vector.tolist() if self._sizes else []
        return self._names[sizes.index(max(sizes))] if sizes else None

    def before_forward(self, call: ForwardCall) -> None:
        is_due = self._engine.global_steps % _SAMPLE_EVERY == 0 and not self._sampled
        can_watch = call.through_engine and not self._adapter.is_compiled_from_outside
        if is_due and can_watch and torch.is_grad_enabled():
            modules = ((name, module) for name, module in uncompiled_modules(self._engine.module) if name)
            watch_calls(self._patches, modules, self._sampler)

    def after_forward(self, call: ForwardCall) -> None:
        self._patches.undo()

    def before_update(self, step: Step) -> None:
        sampled, self._sampled, self._sizes = self._sampled, [], None
        if sampled:
            sizes = torch.stack([size for _, size in sampled]).float()
            # Masks are filled with inf or with the lowest number, give or take a score, on purpose.
            sizes = sizes.where(sizes < 0.99 * FP16_MAX, 0)
            self._names, self._sizes = [name for name, _ in sampled], step.fetch(sizes)
            step.reading.activation_absmax = sizes.max()

    def _sampler(self, name: str, *_call: Any) -> AfterCall:
        def sample(outputs: Any) -> None:
            with never_failing("sampling activations"):
                for tensor in tensors_in(outputs)[:1]:
                    if tensor.dtype is torch.float16:
                        self._sampled.append((name, absmax(tensor)))

        return sample
