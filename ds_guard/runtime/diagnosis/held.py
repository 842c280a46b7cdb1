"""Holds what a replay needs of each forward call, until the step has been decided."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.redirection import redirected_method
from ds_guard.runtime.callbacks import BackwardPass, Callback, ForwardCall, Step
from ds_guard.runtime.tensors.copies import map_tensors
from ds_guard.runtime.tensors.randomness import RandomState, capture_randomness, host_randomness_moved
from ds_guard.runtime.tensors.samples import sample_rows
from ds_guard.runtime.tensors.stats import extremes

# Charged for each call's random state, so that the cap also bounds the number of calls.
_CALL_BYTES = 2**15
# How often to look whether the model draws from Python's or NumPy's generator, until it is seen to.
_FIRST_CALLS, _THEN_EVERY = 8, 101


@dataclass
class HeldCall:
    """One forward call, and what came back to it. Replay files store all but the samples."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    randomness: RandomState
    autocast: torch.dtype | None
    micro_batch: int | None = None
    """Of the backward pass that went through this call."""
    output_ranges: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Shows whether a replay gave the same outputs."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """What came back from the loss, by output."""
    oversized_gradients: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Only the range of those past the cap, over their last dimension."""
    training: bool | None = None
    """The model's mode, which the loop may have changed since."""
    method: str | None = None
    """What stood in for the model's `forward`, as Lightning's `training_step` does."""
    output_samples: dict[str, Tensor] = field(default_factory=dict, metadata={"stored": False})
    """Where the loss is computed outside the model: some rows of each output, for the test of divergence."""
    gradient_samples: dict[str, Tensor] = field(default_factory=dict, metadata={"stored": False})


@dataclass(eq=False)
class _Holding:
    """It lives as long as its call's graph, so an evaluation without `no_grad` uses up no room."""

    number: int
    size: int = 0
    call: HeldCall | None = None
    refusal: str | None = None


@dataclass
class _Reached:
    """A call that one backward pass went through."""

    holding: _Holding
    call: HeldCall | None


class _TooLargeError(Exception):
    pass


def copy_input(tensor: Tensor) -> Tensor:
    """A copy, because loaders reuse their buffers and some models write into their inputs."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def held_calls(backward: BackwardPass | None) -> tuple[list[HeldCall], str | None]:
    """The calls that a pass went through, in their forward order; or why it cannot be replayed."""
    reached = sorted(backward.notes(_Reached), key=lambda one: one.holding.number) if backward else []
    if not reached:
        return [], "the faulty forward pass did not go through the engine or its model"
    if refusal := next((one.holding.refusal for one in reached if one.call is None), None):
        return [], refusal
    return [one.call for one in reached if one.call is not None], None


class InputHolder(Callback):
    """Copies each call's inputs and random state, and the gradient that its outputs get."""

    def __init__(self, adapter: EngineAdapter, max_bytes: int, takes_samples: bool) -> None:
        self._adapter = adapter
        self._takes_samples = takes_samples
        self._max_bytes = max_bytes
        self._holdings: weakref.WeakSet[_Holding] = weakref.WeakSet()
        self._running: _Holding | None = None
        self._latest: _Holding | None = None
        self._ignores_own_loss = False
        """The model gives a loss, and the loop trains on another, as DPO does."""
        self._calls_seen = 0
        self._draws_on_host = False

    def before_forward(self, call: ForwardCall) -> None:
        if not torch.is_grad_enabled():
            return
        self._calls_seen += 1
        self._running = self._latest = holding = _Holding(self._calls_seen)
        try:
            if call.kwargs.get("past_key_values") is not None:
                holding.refusal = "a replay would change the cache in past_key_values"
            else:
                self._hold(holding, call)
        except _TooLargeError:
            holding.refusal = "the step's inputs are larger than max_held_bytes"
        except Exception as error:
            holding.refusal = f"the inputs could not be held ({type(error).__name__}: {str(error)[:200]})"

    def _hold(self, holding: _Holding, call: ForwardCall) -> None:
        room, size = self._room(), _CALL_BYTES

        def copy(tensor: Tensor) -> Tensor:
            nonlocal size
            size += _size(tensor)
            if size > room:
                raise _TooLargeError
            return copy_input(tensor)

        args, kwargs = map_tensors(copy, (call.args, call.kwargs))
        if size > room:
            raise _TooLargeError
        autocast = self._adapter.autocast_of_next_forward(call.through_engine)
        with_host = self._draws_on_host or holding.number <= _FIRST_CALLS or holding.number % _THEN_EVERY == 0
        holding.call = HeldCall(
            args,
            kwargs,
            capture_randomness(self._adapter.device, with_host),
            autocast,
            training=self._adapter.engine.module.training,
            method=redirected_method(self._adapter.engine.module),
        )
        holding.size = size
        self._holdings.add(holding)

    def after_forward(self, call: ForwardCall) -> None:
        holding, self._running, loss_path = self._running, None, call.loss_path
        if holding is None:
            return
        if holding.call is not None:
            if not self._draws_on_host and "python" in holding.call.randomness:
                self._draws_on_host = host_randomness_moved(holding.call.randomness)
            has_outside_loss = loss_path is None or self._ignores_own_loss
            paths = call.outputs if loss_path is None else [loss_path]
            holding.call.output_ranges = {path: extremes(call.outputs[path]) for path in paths}
            for path, output in call.outputs.items() if self._takes_samples and has_outside_loss else ():
                if (sample := sample_rows(output)) is not None and _size(sample) <= self._room():
                    holding.call.output_samples[path] = sample

        def note_gradient(backward: BackwardPass, path: str, gradient: Tensor) -> None:
            held = _reached(backward, holding).call
            # Once the model's own loss has its gradient, that of the logits follows from it.
            if held is None or (gradient.ndim and loss_path in held.gradients):
                return
            self._ignores_own_loss = loss_path not in (None, path)
            if path in held.output_samples and (sample := sample_rows(gradient)) is not None:
                held.gradient_samples[path] = sample
            if gradient.ndim == 0 or _size(gradient) <= self._room():
                # A copy, because a CUDA graph or a fused loss writes into the same memory again.
                held.gradients[path] = gradient.detach().clone()
                holding.size += _size(gradient)
            else:
                is_dense = gradient.layout is torch.strided and gradient.ndim > 1
                low, high = gradient.detach().aminmax(dim=-1) if is_dense else extremes(gradient)
                held.oversized_gradients[path] = (low, high)

        call.listeners.append(note_gradient)

    def after_backward(self, backward: BackwardPass) -> None:
        """A compiled backward pass runs no hook, and a model may show no output to put one on."""
        if backward.through_engine and self._latest is not None and not backward.notes(_Reached):
            _reached(backward, self._latest)
        self._latest = None

    def after_update(self, step: Step) -> None:
        """A loop that keeps its losses keeps their graphs, which must not keep the inputs."""
        for holding in self._holdings:
            holding.call, holding.refusal = None, "the forward pass ran before the last step"
        self._holdings.clear()

    def _room(self) -> int:
        return self._max_bytes - (sum(holding.size for holding in self._holdings) if self._holdings else 0)


def _reached(backward: BackwardPass, holding: _Holding) -> _Reached:
    reached = next((one for one in backward.notes(_Reached) if one.holding is holding), None)
    if reached is None:
        fresh: dict[str, Any] = {
            "micro_batch": backward.micro_batch,
            "gradients": {},
            "oversized_gradients": {},
            "gradient_samples": {},
        }
        backward.note(reached := _Reached(holding, holding.call and replace(holding.call, **fresh)))
    return reached


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
