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

from ds_guard.events.incident import NonFinite, Phase
from ds_guard.runtime.adapters import autograd, replaying
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.modules import AfterCall, uncompiled_modules, watch_calls
from ds_guard.runtime.adapters.passes import PassTracker
from ds_guard.runtime.adapters.patching import Patches, do_nothing
from ds_guard.runtime.callbacks import BackwardPass, Callback, Step
from ds_guard.runtime.data.rows import MAX_SAMPLES, BatchLayout
from ds_guard.runtime.diagnosis.kept_tensors import kept_tensors
from ds_guard.runtime.diagnosis.tracer import Culprit, name_inputs
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.reporting.rate_limit import RateLimit
from ds_guard.runtime.tensors.stats import REDUCIBLE, extremes
from ds_guard.runtime.tensors.trees import graph_outputs, tensors_in

TRACED_STEPS = 50
_MAX_TRACED_STEPS = 500
_MASK = re.compile("mask|bias")


@dataclass
class _Sizes:
    """A tensor's extremes, on the device: a pair for each row of the batch, if its shape shows them."""

    name: str
    values: Tensor
    lowest: Tensor
    is_scalar: bool
    signed: bool
    """Whether -inf is a fault in it. In a model's activations it is a mask as a rule."""

    def _bad(self, signed: bool) -> Tensor:
        bad = ~(self.values < math.inf)
        return bad | self.lowest.isneginf() if (signed or self.signed) and not bad.any() else bad

    def is_bad(self, signed: bool = False) -> bool:
        return bool(self._bad(signed).any())

    def non_finite(self) -> NonFinite:
        """Return the worst value of a tensor that is bad."""
        return NonFinite.NAN if self.values.isnan().any() else NonFinite.INF

    def bad_rows(self) -> list[int]:
        return self._bad(True).nonzero().flatten().tolist()[:MAX_SAMPLES] if self.values.ndim else []


@dataclass(eq=False)
class _Call:
    """One call of a module."""

    name: str
    kind: str
    """Its class's name."""
    first_node: int
    inputs: list[_Sizes]
    outputs: list[_Sizes] = field(default_factory=list)
    children: list[_Call] = field(default_factory=list)

    def was_handed_the_fault(self) -> bool:
        takes_masked_scores = self.kind.endswith(("Loss", "Softmax"))
        main_input = [one for one in self.inputs if not _MASK.search(one.name)][:1]
        return bool(_first_bad(self.inputs) or _first_bad(main_input, signed=not takes_masked_scores))


@dataclass
class _Gradients:
    """What one autograd node returned, or without an operation, what the loss sent back."""

    module: str
    operation: str | None
    sizes: list[_Sizes]
    received: list[_Sizes]


class RealPassTracer(Callback):
    """Measures each module's inputs, outputs and gradients, for some steps after `start`."""

    def __init__(self, adapter: EngineAdapter, passes: PassTracker) -> None:
        self._adapter = adapter
        self._model: Module = adapter.engine.module
        self._passes = passes
        self._patches = Patches()
        self._starts = RateLimit(burst=3, refill_steps=10 * _MAX_TRACED_STEPS)
        self._last_step = 0
        self._last_fault: int | None = None
        self._stack: list[_Call] = []
        self._layout = BatchLayout()
        self._modules_by_node: list[tuple[int, str]] = []
        self.is_tracing = False

    def start(self, step: int) -> int:
        """Start tracing, if the rate limit allows, and return for how many steps. All ranks must call it."""
        gap, self._last_fault = step - (self._last_fault or step), step
        would_recompile = self._adapter.ranks.ranks_where(self._adapter.is_compiled_from_outside)
        if not self.is_tracing and not would_recompile and self._starts.take(step):
            # A fault that came back too late for the last tracing may well take as long again.
            self.is_tracing, self._last_step = True, step + min(max(TRACED_STEPS, 2 * gap), _MAX_TRACED_STEPS)
            with never_failing("tracing real passes"):
                watch_calls(self._patches, uncompiled_modules(self._model), self._enter)
        return self._last_step - step if self.is_tracing else 0

    def after_update(self, step: Step) -> None:
        if self.is_tracing and step.number >= self._last_step:
            self.close()

    def close(self) -> None:
        self.is_tracing = False
        self._patches.undo()

    def _enter(self, name: str, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AfterCall:
        if (
            replaying.is_replaying
            or autograd.is_being_traced()
            or not (self._stack or torch.is_grad_enabled())
        ):
            return do_nothing
        call = _Call(name, type(module).__name__, autograd.next_node_number(), [])
        with never_failing("tracing real passes"):
            if not self._stack:
                self._modules_by_node = []
                self._layout = self._layout if autograd.is_in_backward() else BatchLayout.of(args, kwargs)
            call.inputs = [
                sizes
                for path, tensor in name_inputs(args, kwargs)
                for sizes in self._measure([tensor], path, not self._stack and not _MASK.search(path))
            ]
        if self._stack:
            self._stack[-1].children.append(call)
        self._stack.append(call)
        self._modules_by_node.append((call.first_node, name))
        return self._leave

    def _leave(self, outputs: Any) -> None:
        call = self._stack.pop()
        with never_failing("tracing real passes"):
            tensors = tensors_in(outputs) or list(graph_outputs(outputs).values())
            call.outputs = self._measure(tensors)
            if self._stack:
                self._modules_by_node.append((autograd.next_node_number(), self._stack[-1].name))
            else:
                self._hook_graph(call, [tensor for tensor in tensors if tensor.grad_fn is not None])

    def _hook_graph(self, call: _Call, outputs: list[Tensor]) -> None:
        layout, borders = self._layout, [number for number, _ in self._modules_by_node]

        def note(
            module: str, operation: str | None, returned: Sequence[Any], received: Sequence[Any] = ()
        ) -> None:
            if torch.compiler.is_compiling() or replaying.is_replaying:
                return
            with never_failing("tracing real passes"):
                backward = self._passes.running()
                if operation is None and call not in backward.notes(_Call):
                    backward.note(call)
                sizes, given = (self._measure(one, "", True, layout) for one in (returned, received))
                backward.note(_Gradients(module, operation, sizes, given))

        def hook_for(module: str, operation: str) -> Any:
            return lambda returned, received: note(module, operation, returned, received)

        # The loop may add a term that the model keeps in an attribute, such as a router's auxiliary loss.
        kept = [] if autograd.is_in_backward() else [tensor for _, _, tensor in kept_tensors(self._model)]
        for node in autograd.nodes_behind(outputs + kept, since=call.first_node):
            if (place := bisect.bisect_right(borders, autograd.node_number(node))) > 0:
                node.register_hook(hook_for(self._modules_by_node[place - 1][1], node.name()))
        # A call within backward is activation checkpointing, which repeats what has been seen.
        for output in () if autograd.is_in_backward() else outputs:
            output.register_hook(lambda gradient: note(call.name, None, [gradient]))

    def _measure(
        self,
        tensors: Iterable[Tensor | None],
        name: str = "",
        signed: bool = False,
        layout: BatchLayout | None = None,
    ) -> list[_Sizes]:
        measured = []
        for tensor in tensors:
            if tensor is None or tensor.is_nested or autograd.is_batched(tensor):
                continue
            if tensor.dtype in REDUCIBLE and tensor.numel():
                is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
                low, high = (
                    (layout or self._layout).extremes_by_row(tensor.detach())
                    if is_dense
                    else extremes(tensor)
                )
                measured.append(_Sizes(name, high, low, tensor.ndim == 0, signed))
        return measured

    def find_culprit(self, backward: BackwardPass, loss_was_bad: bool) -> Culprit | None:
        """Return where the fault began, or None if the pass was not traced or the tracer could not see it."""
        calls = sorted(backward.notes(_Call), key=lambda call: call.first_node)
        first_bad = next((one for one in backward.notes(_Gradients) if _first_bad(one.sizes)), None)
        if (loss_was_bad or first_bad) and (call := _where_it_began(calls)) is not None:
            return _blame_forward(call)
        if first_bad is None:
            detail = "it is non-finite, though the model's output is not"
            return _culprit("loss", None, detail, None) if calls and loss_was_bad else None
        if first_bad.operation is None or _first_bad(first_bad.received):
            detail = "its gradient is non-finite, though the model's output is not"
            return _culprit("loss", None, detail, _first_bad(first_bad.received or first_bad.sizes))
        operation = re.sub(r"Backward\d*$", "", first_bad.operation.rpartition(":")[2])
        detail = f"the derivative of {operation} was non-finite"
        sizes = next(one for one in first_bad.sizes if one.is_bad())
        # A later gradient may be a weight's, whose rows are not samples.
        rows = sizes.bad_rows() if sizes is first_bad.sizes[0] else []
        return Culprit(0, "backward", first_bad.module, sizes.non_finite(), detail, samples=rows)


def _first_bad(sizes: Iterable[_Sizes], signed: bool = False) -> _Sizes | None:
    return next((one for one in sizes if one.is_bad(signed)), None)


def _where_it_began(calls: Sequence[_Call], signed: bool = False) -> _Call | None:
    """Goes back from the last bad output, so that values which the model repaired are not blamed."""
    found = None
    for call in reversed(calls):
        if _first_bad(call.outputs, signed):
            found = call
            if not call.was_handed_the_fault():
                break
            signed = not _first_bad(call.inputs)
    return found


def _blame_forward(call: _Call) -> Culprit:
    if bad_input := _first_bad(call.inputs):
        return _culprit("input", None, f"{bad_input.name} is non-finite", bad_input)
    while (child := _where_it_began(call.children, signed=not _first_bad(call.outputs))) is not None:
        if child.was_handed_the_fault():
            break
        call = child
    signed = not _first_bad(call.outputs)
    only_scalars = child is None and all(one.is_scalar for one in call.outputs if one.is_bad(signed))
    phase: Phase = "loss" if call.kind.endswith("Loss") or only_scalars else "forward"
    sizes = _first_bad(call.outputs, signed)
    return _culprit(phase, call.name, "it made non-finite values from finite inputs", sizes)


def _culprit(phase: Phase, module: str | None, detail: str, sizes: _Sizes | None) -> Culprit:
    value, rows = (sizes.non_finite(), sizes.bad_rows()) if sizes else (None, [])
    return Culprit(0, phase, module, value, detail, samples=rows)
