"""Warns about a tensor that is running out of range, before it overflows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ds_guard.runtime.tensors.stats import absmax
from ds_guard.runtime.tensors.trees import tensors_in

FP16_MAX = torch.finfo(torch.float16).max
# Adam's state and the gradient norm hold squares in fp32, so they overflow long before the gradient does.
SQUARE_LIMIT = math.sqrt(torch.finfo(torch.float32).max)
SAMPLE_EVERY = 20


class ActivationSampler:
    """Measures fp16 module outputs in one forward call out of every few steps, on the device."""

    def __init__(self, model: Module) -> None:
        self._modules = [(name, module) for name, module in model.named_modules() if name]
        self._names: list[str] = []
        self._values: list[Tensor] = []

    @contextmanager
    def sampling(self) -> Iterator[None]:
        modules = [] if self._values else self._modules
        handles = [module.register_forward_hook(self._hook_for(name)) for name, module in modules]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def _hook_for(self, name: str) -> Callable[..., None]:
        def hook(_module: Module, _inputs: Any, outputs: Any) -> None:
            for tensor in tensors_in(outputs)[:1]:
                if tensor.dtype is torch.float16:
                    self._names.append(name)
                    self._values.append(absmax(tensor))

        return hook

    def summary(self) -> tuple[float | Tensor, Tensor | None]:
        if not self._values:
            return 0.0, None
        values = torch.stack(self._values).float()
        # Masks are filled with inf or with the lowest number, give or take a score, on purpose.
        values = values.where(values < 0.99 * FP16_MAX, 0)
        return values.max(), values

    def finish(self, fetched: Tensor | None) -> str | None:
        """The module with the largest output."""
        sizes = [] if fetched is None else fetched.tolist()
        name = self._names[sizes.index(max(sizes))] if sizes else None
        self._names, self._values = [], []
        return name


class RangeAlarm:
    """Speaks once for a tensor, and again only when it has come a good deal nearer to the limit."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        self._told: dict[str, float] = {}

    def message(self, tensor: str, value: float, limit: float, limit_name: str) -> str | None:
        share = value / limit
        if share < self.threshold or share < 1.5 * self._told.get(tensor, 0.0):
            return None
        self._told[tensor] = share
        nearness = f"{share:.0%} of" if share <= 1 else "past"
        return (
            f"{tensor} is running out of range: absmax {value:.3g} is {nearness} {limit_name} ({limit:.3g})"
        )
