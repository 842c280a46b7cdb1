"""Holds what a replay needs of each forward call, until the step turns out healthy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ds_guard.runtime.diagnosis.randomness import RandomState, capture_randomness
from ds_guard.runtime.tensors.stats import extremes
from ds_guard.runtime.tensors.trees import map_tensors, named_tensors, tensors_in

# Charged for each call's random state, so that the cap also bounds the number of calls.
_CALL_BYTES = 2**15


@dataclass
class HeldCall:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    randomness: RandomState
    autocast: torch.dtype | None
    micro_batch: int | None = None
    """Of the backward pass that went through this call, if any has."""
    output_ranges: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Shows whether a replay gave the same outputs."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """What came back from the loss, by output."""
    oversized_gradients: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Only the range of those past the cap."""


def copy_input(tensor: Tensor) -> Tensor:
    """A copy, because loaders reuse their buffers and some models write into their inputs."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def graph_outputs(outputs: Any) -> dict[str, Tensor]:
    return {path: tensor for path, tensor in named_tensors(outputs) if tensor.grad_fn is not None}


def own_loss(outputs: Any) -> tuple[str, Tensor] | None:
    """The loss, where the model computes it: a scalar output, one named so, or the first of a tuple."""
    if isinstance(outputs, Mapping):
        path, loss = "loss", outputs.get("loss")
    elif isinstance(outputs, tuple | list) and outputs:
        path, loss = "0", outputs[0]
    else:
        path, loss = "", outputs
    return (path, loss) if isinstance(loss, Tensor) and loss.ndim == 0 and loss.grad_fn is not None else None


class Holder:
    def __init__(self, max_bytes: int, device: torch.device) -> None:
        self._max_bytes = max_bytes
        self._device = device
        self.end_step()

    def end_step(self) -> None:
        self._calls: list[HeldCall] = []
        self._room = self._max_bytes
        self._refusals: dict[int, str] = {}

    def hold(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], autocast: torch.dtype | None, micro_batch: int
    ) -> HeldCall | None:
        if kwargs.get("past_key_values") is not None:
            self._refusals[micro_batch] = "a replay would change the cache in past_key_values"
            return None
        if not self._reserve(_CALL_BYTES + sum(map(_size, tensors_in((args, kwargs))))):
            self._refusals[micro_batch] = "the step's inputs are larger than max_held_bytes"
            return None
        call = HeldCall(*map_tensors(copy_input, (args, kwargs)), capture_randomness(self._device), autocast)  # type: ignore[call-arg]
        self._calls.append(call)
        return call

    def note_outputs(self, call: HeldCall, outputs: Mapping[str, Tensor]) -> None:
        call.output_ranges = {path: extremes(tensor) for path, tensor in outputs.items()}

    def note_gradient(self, call: HeldCall, path: str, gradient: Tensor, micro_batch: int) -> None:
        call.micro_batch = micro_batch
        if gradient.ndim == 0 or self._reserve(_size(gradient)):
            call.gradients[path] = gradient.detach()
        else:
            call.oversized_gradients[path] = extremes(gradient)

    def _reserve(self, size: int) -> bool:
        fits = size <= self._room
        self._room -= size if fits else 0
        return fits

    def calls_of(self, micro_batch: int) -> list[HeldCall]:
        return [call for call in self._calls if call.micro_batch == micro_batch]

    def refusal(self, micro_batch: int) -> str | None:
        """Why this micro-batch cannot be replayed here."""
        if micro_batch in self._refusals or self.calls_of(micro_batch):
            return self._refusals.get(micro_batch)
        return "the faulty forward pass did not go through the engine, or its inputs could not be held"


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
