"""Warns about a tensor that is running out of range, before it overflows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ds_guard.escaping import printable
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.callbacks import Callback, Step
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.observation.activations import ActivationSampler
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.tensors.stats import FP16_MAX

# Adam's state and the gradient norm hold squares in fp32, so they overflow long before the gradient does.
_SQUARE_LIMIT = math.sqrt(torch.finfo(torch.float32).max)


class RangeWarning(Callback):
    """Warns from the rank nearest to a limit: once for a tensor, and again when it has grown by half."""

    def __init__(
        self,
        adapter: EngineAdapter,
        threshold: float,
        recorder: Recorder,
        names: Sequence[str],
        activations: ActivationSampler | None,
    ) -> None:
        self._adapter = adapter
        self._threshold = threshold
        self._recorder = recorder
        self._names = names
        self._activations = activations
        self._rank = own_rank()
        self._warned_at: dict[str, float] = {}

    def after_update(self, step: Step) -> None:
        status = step.status
        if status.bad_gradients:
            return
        limit, limit_name, divisor = self._gradient_limit(step)
        largest = status.largest_finite_absmax
        if largest / divisor >= self._threshold * limit and self._is_first_at(largest, status.absmax):
            absmax = step.gradients.absmax
            name = self._names[max(absmax, key=absmax.__getitem__)]
            self._warn(f"the gradient of {name}", largest / divisor, limit, limit_name)
        largest = max(status.activation_absmax.values())
        if largest and self._activations and self._is_first_at(largest, status.activation_absmax):
            self._warn(
                f"the output of {self._activations.largest_module()}", largest, FP16_MAX, "fp16's limit"
            )

    def _is_first_at(self, largest: float, by_rank: dict[int, float]) -> bool:
        return min(rank for rank, value in by_rank.items() if value == largest) == self._rank

    def _gradient_limit(self, step: Step) -> tuple[float, str, float]:
        """Return the limit, its name, and what to divide a gradient by before comparing them."""
        scale = self._adapter.scale
        if not self._adapter.computes_in_fp16:
            return _SQUARE_LIMIT, "what fp32 can square, as Adam and the norm do", 1.0
        if scale.dynamic and scale.reaches_loss:
            # A dynamic scale keeps gradients near the limit on purpose, until it has no room left.
            return FP16_MAX, "fp16's limit at the lowest loss scale", step.scale / scale.minimum
        return FP16_MAX, "fp16's limit", 1.0

    def _warn(self, tensor: str, value: float, limit: float, limit_name: str) -> None:
        share = value / limit
        if share < self._threshold or share < 1.5 * self._warned_at.get(tensor, 0.0):
            return
        self._warned_at[tensor] = share
        nearness = f"{share:.0%} of" if share <= 1 else "past"
        message = (
            f"{tensor} is running out of range: absmax {value:.3g} is {nearness} {limit_name} ({limit:.3g})"
        )
        self._recorder.notice("range", f"{printable(message)} on rank {self._rank}", [self._rank])
