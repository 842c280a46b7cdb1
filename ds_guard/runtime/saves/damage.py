"""Tells the non-finite values that training made from those that a model was built with."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ds_guard.checkpoints.allowances import RUNNING_STATISTICS, Allowed, merged, optimizer_entry
from ds_guard.escaping import printable
from ds_guard.runtime.adapters.modules import is_persistent
from ds_guard.runtime.adapters.optimizers import adapter_for, local_part, optimizer_state
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.tensors.stats import absmax, is_finite, tensor_stats

_MAX_NAMED = 5
_MOMENT = re.compile("avg|moment|sum|sq|state[12]|absmax")


class Saved(NamedTuple):
    """This rank's part of one tensor that a save would write."""

    name: str
    values: Tensor
    allowed: Allowed | None = None


def _parameters(model: Module) -> Iterator[tuple[str, Tensor]]:
    return model.named_parameters(remove_duplicate=False)


def _buffers(model: Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, buffer in module.named_buffers(prefix, recurse=False, remove_duplicate=False):
            if is_persistent(module, name.rpartition(".")[2]):
                yield name, buffer


class Baseline:
    """What was non-finite before training could have made it so: masks, packed weights, unset statistics."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self.allowed: dict[str, Allowed] = {}
        """By name, for the tensors that were not finite."""
        self._buffers_seen: set[str] = set()

    def scan_model(self) -> None:
        """For before the first step."""
        self._scan(_parameters(self._model))
        self._buffers_seen = set()
        self._scan_new_buffers()

    def scan_what_the_first_step_made(self, optimizer: Any) -> None:
        """Buffers that are registered on first use, and optimizer state such as a running minimum."""
        self._scan_new_buffers()
        states = ((key, values) for key, _, values in optimizer_state(optimizer) if not _MOMENT.search(key))
        infinite = {key for key, values in states if values.is_floating_point() and absmax(values).isinf()}
        self.allowed = merged(self.allowed, {optimizer_entry(key): "inf" for key in infinite})

    def _scan_new_buffers(self) -> None:
        new = [(name, buffer) for name, buffer in _buffers(self._model) if name not in self._buffers_seen]
        self._buffers_seen.update(name for name, buffer in new if not torch.nn.parameter.is_lazy(buffer))
        self._scan((name, buffer) for name, buffer in new if not name.endswith(RUNNING_STATISTICS))

    def _scan(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        found: dict[str, Allowed] = {}
        for name, tensor in tensors:
            try:
                values = local_part(tensor)
                largest = absmax(values).item() if values.is_floating_point() else 0.0
            except Exception:
                # A lazy, meta or quantized tensor may have no values to read.
                continue
            if not math.isfinite(largest):
                found[name] = "nan" if math.isnan(largest) and not tensor.requires_grad else "inf"
        self.allowed = merged(self.allowed, found)

    def model_tensors(self) -> Iterator[Saved]:
        """Everything in the model's state dict."""
        for name, parameter in self._model.named_parameters():
            allowed = self.allowed.get(name)
            if parameter.requires_grad:
                allowed = allowed and "inf"
            elif hasattr(parameter, "quant_state"):
                allowed = "nan"
            yield Saved(name, local_part(parameter), allowed)
        for name, buffer in _buffers(self._model):
            yield Saved(
                name, buffer, None if name.endswith(RUNNING_STATISTICS) else self.allowed.get(name, "inf")
            )

    def optimizer_tensors(self, engine: Any, optimizer: Any) -> Iterator[Saved]:
        """The engine's optimizer state and master weights; without an engine, the optimizer's state."""
        adapter = None if engine is None else adapter_for(engine)
        for key, weights, state in optimizer_state(optimizer):
            name = optimizer_entry(key)
            for piece in [state] if adapter is None else adapter.without_padding(weights, state):
                yield Saved(name, piece, self.allowed.get(name))
        if adapter is None:
            return
        # They are flat copies of the trained weights, with whatever inf those began with.
        trains_inf = any(
            p.requires_grad and name in self.allowed for name, p in self._model.named_parameters()
        )
        for weights in adapter.master_weights():
            for piece in adapter.without_padding(weights, weights):
                yield Saved("fp32 master weights", piece, "inf" if trains_inf else None)


def find_damage(tensors: Iterable[Saved]) -> list[str]:
    """The first few, each with its counts."""
    found: list[str] = []
    for name, values, allowed in tensors:
        with never_failing("checking a tensor before a save"):
            if len(found) < _MAX_NAMED and allowed != "nan" and not values.is_meta and not is_finite(values):
                stats = tensor_stats(values)
                if stats.nan or allowed is None:
                    found.append(f"{printable(name)} ({stats.nan} NaN, {stats.inf} inf)")
    return found
