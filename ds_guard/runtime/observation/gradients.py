"""Sees each local gradient as backward produces it, before DeepSpeed reduces or frees it."""

from __future__ import annotations

import array
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ds_guard.runtime.tensors.stats import TensorStats, extremes, tensor_stats

_INF = math.inf
_SMALL = 2**14
_FOLD_AT = 4096
_MOST_FIRINGS = 2**21


@dataclass(frozen=True)
class Fault:
    """The first non-finite gradient of one parameter in a step."""

    micro_batch: int
    stats: TensorStats | None
    """None where the hook could not count, as on an accelerator."""


@dataclass
class StepGradients:
    """What the hooks saw in one step, by parameter index. Values still carry the loss scale."""

    absmax: dict[int, float]
    faults: dict[int, Fault]


class GradientWatch(ABC):
    def __init__(self, named_parameters: Iterable[tuple[str, Parameter]]) -> None:
        named = list(named_parameters)
        self.names = [name for name, _ in named]
        self.parameters = [parameter for _, parameter in named]
        self.micro_batch = 0
        """Backward passes begun in this step."""
        self._unhooked = list(range(len(named)))
        self._handles: dict[int, Any] = {}
        self._hook_tables: list[dict[int, Any]] = []

    def hook_trainable(self) -> None:
        """Hook every parameter that takes a gradient by now; some are unfrozen in the middle of a run."""
        fresh = [index for index in self._unhooked if self.parameters[index].requires_grad]
        for index in fresh:
            handle = self.parameters[index].register_hook(self._hook_for(index))
            self._handles[index] = handle
            self._hook_tables.append(handle.hooks_dict_ref())
        if fresh:
            self._unhooked = [index for index in self._unhooked if index not in self._handles]

    def stay_last(self) -> None:
        """Move behind hooks that were added later, so as to see the gradient that they return."""
        if sum(map(len, self._hook_tables)) == len(self._hook_tables):
            return
        for handle, table in zip(self._handles.values(), self._hook_tables, strict=True):
            if len(table) > 1 and handle.id in table:
                table[handle.id] = table.pop(handle.id)

    @property
    def handles(self) -> list[Any]:
        return list(self._handles.values())

    def remove(self) -> None:
        for handle in self._handles.values():
            handle.remove()
        self._handles, self._hook_tables, self._unhooked = {}, [], []

    @abstractmethod
    def _hook_for(self, index: int) -> Callable[[Tensor | None], None]: ...

    @abstractmethod
    def summary(self) -> tuple[float | Tensor, Tensor | None]:
        """The largest magnitude, non-finite after a fault, and what must be fetched for `finish`."""

    @abstractmethod
    def finish(self, fetched: Tensor | None) -> StepGradients:
        """End the step, given the host copy of what `summary` asked for."""


class EagerWatch(GradientWatch):
    """For CPU tensors, where reading a value costs nothing: counts a bad gradient at once."""

    def __init__(self, named_parameters: Iterable[tuple[str, Parameter]]) -> None:
        super().__init__(named_parameters)
        self._absmax: dict[int, float] = {}
        self._faults: dict[int, Fault] = {}
        # torch writes here and Python reads, which spares two tensors and two calls a gradient.
        self._bounds = array.array("f", [0, 0])
        self._slots = tuple(
            torch.frombuffer(self._bounds, dtype=torch.float32, count=1, offset=offset).squeeze_()
            for offset in (0, 4)
        )

    def _hook_for(self, index: int) -> Callable[[Tensor | None], None]:
        parameter = self.parameters[index]
        is_small = parameter.dtype is torch.float32 and full_size(parameter) <= _SMALL
        return functools.partial(self._see_small if is_small else self._see, index)

    def _see_small(self, index: int, gradient: Any) -> None:
        """With hundreds of these, each call counts, so the usual case is tried without a question."""
        try:
            torch.aminmax(gradient, out=self._slots)
        except (RuntimeError, TypeError, IndexError):
            return self._see(index, gradient)
        bounds = self._bounds
        largest = bounds[1] if bounds[1] > -bounds[0] else -bounds[0]
        if largest < _INF and index not in self._absmax:
            self._absmax[index] = largest
            return None
        return self._note(index, gradient, largest)

    def _see(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            low, high = extremes(gradient)
            self._note(index, gradient, max(high.item(), -low.item()))

    def _note(self, index: int, gradient: Tensor, largest: float) -> None:
        if largest < _INF:
            self._absmax[index] = max(largest, self._absmax.get(index, 0.0))
        elif index not in self._faults:
            self._faults[index] = Fault(self.micro_batch, tensor_stats(gradient))

    def summary(self) -> tuple[float | Tensor, Tensor | None]:
        return math.inf if self._faults else max(self._absmax.values(), default=0.0), None

    def finish(self, fetched: Tensor | None) -> StepGradients:
        step = StepGradients(self._absmax.copy(), self._faults)
        self._absmax.clear()
        self._faults = {}
        self.micro_batch = 0
        return step


class DeferredWatch(GradientWatch):
    """For accelerators: each minimum and maximum stays on the device until the step's one sync."""

    def __init__(self, named_parameters: Iterable[tuple[str, Parameter]]) -> None:
        super().__init__(named_parameters)
        self._indices: list[int] = []
        self._micro_batches: list[int] = []
        self._extremes: list[Tensor] = []
        self._folded: list[Tensor] = []

    def _hook_for(self, index: int) -> Callable[[Tensor | None], None]:
        def hook(gradient: Tensor | None) -> None:
            if gradient is None:
                return
            self._extremes += extremes(gradient)
            self._indices.append(index)
            self._micro_batches.append(self.micro_batch)
            if len(self._extremes) >= _FOLD_AT:
                self._fold()

        return hook

    def _fold(self) -> None:
        """Pack the single values, each of which takes a whole allocator block."""
        if self._extremes:
            self._folded.append(torch.stack(self._extremes).float().view(-1, 2).abs().amax(dim=1))
            self._extremes = []
        # An engine that never steps must not grow for ever; the reduced gradient still shows old faults.
        if len(self._indices) > _MOST_FIRINGS:
            dropped = len(self._folded.pop(0))
            del self._indices[:dropped], self._micro_batches[:dropped]

    def summary(self) -> tuple[float | Tensor, Tensor | None]:
        self._fold()
        if not self._folded:
            return 0.0, None
        magnitudes = torch.cat(self._folded)
        return magnitudes.max(), magnitudes

    def finish(self, fetched: Tensor | None) -> StepGradients:
        step = StepGradients({}, {})
        magnitudes = [] if fetched is None else fetched.tolist()
        for index, micro_batch, largest in zip(self._indices, self._micro_batches, magnitudes, strict=True):
            if not largest < math.inf:
                step.faults.setdefault(index, Fault(micro_batch, None))
            elif largest > step.absmax.get(index, -1.0):
                step.absmax[index] = largest
        self._indices, self._micro_batches, self._folded = [], [], []
        self.micro_batch = 0
        return step


def full_size(parameter: Parameter) -> int:
    """ZeRO-3 leaves an empty tensor in the place of a partitioned parameter."""
    return int(getattr(parameter, "ds_numel", parameter.numel()))
