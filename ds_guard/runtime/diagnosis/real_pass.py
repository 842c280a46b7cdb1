"""Finds the origin of a fault that cannot be replayed, by watching the real passes until it comes again.

It must not change a bit of their results. So it uses no dispatch mode, under which torch picks other kernels,
and it names modules and autograd nodes, not source lines. Nothing is read from the device before a fault.
"""

from __future__ import annotations

import bisect
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ds_guard.events.incident import Phase
from ds_guard.runtime.adapters import autograd, replaying
from ds_guard.runtime.adapters.modules import AfterCall, uncompiled_modules, watch_calls
from ds_guard.runtime.adapters.passes import PassTracker
from ds_guard.runtime.adapters.patching import Patches, do_nothing
from ds_guard.runtime.callbacks import BackwardPass, Callback, Step
from ds_guard.runtime.diagnosis.rows import MAX_SAMPLES, BatchLayout
from ds_guard.runtime.diagnosis.tracer import Culprit, name_inputs
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.reporting.rate_limit import RateLimit
from ds_guard.runtime.tensors.stats import REDUCIBLE, absmax
from ds_guard.runtime.tensors.trees import tensors_in

TRACED_STEPS = 50


@dataclass
class _Sizes:
    """A tensor's largest value, on the device: one for each row of the batch, if its shape shows them."""

    name: str
    values: Tensor
    is_scalar: bool

    def is_bad(self) -> bool:
        return not bool((self.values < math.inf).all())

    def bad_rows(self) -> list[int]:
        rows = (~(self.values < math.inf)).nonzero().flatten().tolist() if self.values.ndim else []
        return rows[:MAX_SAMPLES]


@dataclass(eq=False)
class _Call:
    """One call of a module."""

    name: str
    is_loss: bool
    first_node: int
    inputs: list[_Sizes]
    outputs: list[_Sizes] = field(default_factory=list)
    children: list[_Call] = field(default_factory=list)


@dataclass
class _Gradients:
    """What one autograd node returned, or without an operation, what the loss sent back."""

    module: str
    operation: str | None
    sizes: list[_Sizes]


class RealPassTracer(Callback):
    """Idle until `start`, and again `TRACED_STEPS` later."""

    def __init__(self, model: Module, passes: PassTracker) -> None:
        self._model = model
        self._passes = passes
        self._patches = Patches()
        self._starts = RateLimit(burst=3, refill_steps=20 * TRACED_STEPS)
        self._last_step = 0
        self._stack: list[_Call] = []
        self._layout = BatchLayout()
        self._modules_by_node: list[tuple[int, str]] = []
        self.is_tracing = False

    def start(self, step: int) -> bool:
        """Whether the next steps are traced. That slows them, so it is granted for few."""
        if not self.is_tracing and self._starts.take(step):
            self.is_tracing, self._last_step = True, step + TRACED_STEPS
            with never_failing("tracing real passes"):
                watch_calls(self._patches, uncompiled_modules(self._model), self._enter)
        return self.is_tracing and step < self._last_step

    def after_update(self, step: Step) -> None:
        if self.is_tracing and step.number >= self._last_step:
            self.close()

    def close(self) -> None:
        self.is_tracing = False
        self._patches.undo()

    def _enter(self, name: str, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AfterCall:
        if replaying.is_replaying or not (self._stack or torch.is_grad_enabled()):
            return do_nothing
        call = _Call(name, type(module).__name__.endswith("Loss"), autograd.next_node_number(), [])
        with never_failing("tracing real passes"):
            if not self._stack:
                self._modules_by_node = []
                self._layout = self._layout if autograd.is_in_backward() else BatchLayout.of(args, kwargs)
            # Outside the model, -inf is a fault unless it is in a mask. Inside, it is a mask as a rule.
            call.inputs = [
                sizes
                for path, tensor in name_inputs(args, kwargs)
                for sizes in self._measure(
                    [tensor], path, not self._stack and not re.search("mask|bias", path)
                )
            ]
        if self._stack:
            self._stack[-1].children.append(call)
        self._stack.append(call)
        self._modules_by_node.append((call.first_node, name))
        return self._leave

    def _leave(self, outputs: Any) -> None:
        call = self._stack.pop()
        with never_failing("tracing real passes"):
            tensors = tensors_in(outputs)
            call.outputs = self._measure(tensors)
            if self._stack:
                self._modules_by_node.append((autograd.next_node_number(), self._stack[-1].name))
            else:
                self._hook_graph(call, [tensor for tensor in tensors if tensor.grad_fn is not None])

    def _hook_graph(self, call: _Call, outputs: list[Tensor]) -> None:
        layout, borders = self._layout, [number for number, _ in self._modules_by_node]

        def note(module: str, operation: str | None, gradients: Sequence[Tensor | None]) -> None:
            if torch.compiler.is_compiling() or replaying.is_replaying:
                return
            with never_failing("tracing real passes"):
                backward = self._passes.running()
                if operation is None and call not in backward.notes(_Call):
                    backward.note(call)
                present = [gradient for gradient in gradients if gradient is not None]
                backward.note(_Gradients(module, operation, self._measure(present, "", True, layout)))

        def hook_for(module: str, operation: str) -> Any:
            return lambda returned, _received: note(module, operation, returned)

        for node in autograd.nodes_behind(outputs, since=call.first_node):
            if (place := bisect.bisect_right(borders, autograd.node_number(node))) > 0:
                node.register_hook(hook_for(self._modules_by_node[place - 1][1], node.name()))
        # A call within backward is activation checkpointing, which repeats what has been seen.
        for output in () if autograd.is_in_backward() else outputs:
            output.register_hook(lambda gradient: note(call.name, None, [gradient]))

    def _measure(
        self,
        tensors: Iterable[Tensor],
        name: str = "",
        signed: bool = False,
        layout: BatchLayout | None = None,
    ) -> list[_Sizes]:
        """With `signed`, -inf counts too."""
        measured = []
        for tensor in tensors:
            if tensor.dtype in REDUCIBLE and tensor.numel() and not tensor.is_nested:
                is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
                values = (
                    (layout or self._layout).largest_by_row(tensor.detach(), signed)
                    if is_dense
                    else absmax(tensor)
                )
                measured.append(_Sizes(name, values, tensor.ndim == 0))
        return measured

    def find_culprit(self, backward: BackwardPass, loss_was_bad: bool) -> Culprit | None:
        """None if the pass was not traced, or its fault arose where the tracer could not see."""
        calls = sorted(backward.notes(_Call), key=lambda call: call.first_node)
        gradients = backward.notes(_Gradients)
        first_bad = next((one for one in gradients if _first_bad(one.sizes)), None)
        from_loss = first_bad is not None and first_bad.operation is None
        if (loss_was_bad or first_bad) and (call := _where_it_began(calls)) is not None:
            return _blame_forward(call)
        if first_bad is not None and not from_loss:
            operation = re.sub(r"Backward\d*$", "", str(first_bad.operation).rpartition(":")[2])
            detail = f"the derivative of {operation} was non-finite"
            return _culprit("backward", first_bad.module, detail, _first_bad(first_bad.sizes[:1]))
        if first_bad is not None:
            detail = "its gradient is non-finite, though the model's output is not"
            return _culprit("loss", None, detail, _first_bad(first_bad.sizes))
        if calls and loss_was_bad:
            return _culprit("loss", None, "it is non-finite, though the model's output is not", None)
        return None


def _first_bad(sizes: Iterable[_Sizes]) -> _Sizes | None:
    return next((one for one in sizes if one.is_bad()), None)


def _where_it_began(calls: Sequence[_Call]) -> _Call | None:
    """Goes back from the last bad output, so that values which the model repaired are not blamed."""
    bad = [call for call in calls if _first_bad(call.outputs)]
    return next((call for call in reversed(bad) if not _first_bad(call.inputs)), bad[0] if bad else None)


def _blame_forward(call: _Call) -> Culprit:
    if bad_input := _first_bad(call.inputs):
        return _culprit("input", None, f"{bad_input.name} is non-finite", bad_input)
    while (child := _where_it_began(call.children)) is not None and not _first_bad(child.inputs):
        call = child
    only_scalars = child is None and all(one.is_scalar for one in call.outputs if one.is_bad())
    phase: Phase = "loss" if call.is_loss or only_scalars else "forward"
    return _culprit(
        phase, call.name, "it made non-finite values from finite inputs", _first_bad(call.outputs)
    )


def _culprit(phase: Phase, module: str | None, detail: str, sizes: _Sizes | None) -> Culprit:
    return Culprit(0, phase, module, detail, samples=sizes.bad_rows() if sizes else [])
