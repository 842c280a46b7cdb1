"""Copies of tensors in host memory. From an accelerator they travel beside the training that follows."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# torch rounds pinned memory up to a power of two, so large tensors are kept in pieces of one.
_PIECE_BYTES = 2**26


class HostCopies:
    """Its memory is reused each time that it is filled."""

    def __init__(self, device: torch.device) -> None:
        self._device_module: Any = None if device.type == "cpu" else torch.get_device_module(device)
        make_stream = getattr(self._device_module, "Stream", None)
        self._stream: Any = make_stream and make_stream()
        self._copies: dict[Any, list[Tensor]] = {}
        self._in_flight: Mapping[Any, Tensor] | None = None

    @torch.no_grad()
    def fill(self, tensors: Mapping[Any, Tensor]) -> None:
        """The tensors must not change until `wait` has been called."""
        stream, earlier, self._copies = self._stream, self._copies, {}
        if stream:
            stream.wait_stream(self._device_module.current_stream())
            self._in_flight = tensors
        with self._device_module.stream(stream) if stream else contextlib.nullcontext():
            for key, tensor in tensors.items():
                pieces, copies = _pieces(tensor), earlier.pop(key, [])
                if [(one.shape, one.dtype) for one in copies] != [(one.shape, one.dtype) for one in pieces]:
                    is_pinned = stream is not None and tensor.device.type != "cpu"
                    copies = [torch.empty(one.shape, dtype=one.dtype, pin_memory=is_pinned) for one in pieces]
                for copy, piece in zip(copies, pieces, strict=True):
                    copy.copy_(piece, non_blocking=stream is not None)
                self._copies[key] = copies

    def wait(self) -> None:
        """Later work on the device waits for the copies. The host does not."""
        if self._in_flight is not None:
            self._device_module.current_stream().wait_stream(self._stream)
            self._in_flight = None

    @torch.no_grad()
    def write_into(self, tensors: Mapping[Any, Tensor]) -> None:
        """A tensor that has no copy, or has changed its shape, stays as it is."""
        if self._stream:
            self._stream.synchronize()
        for key, tensor in tensors.items():
            pieces, copies = _pieces(tensor), self._copies.get(key, [])
            if [one.shape for one in copies] == [one.shape for one in pieces]:
                for copy, piece in zip(copies, pieces, strict=True):
                    piece.copy_(copy)


def _pieces(tensor: Tensor) -> list[Tensor]:
    values = tensor.detach()
    if values.nbytes <= _PIECE_BYTES or not values.is_contiguous():
        return [values]
    return list(values.view(-1).split(_PIECE_BYTES // values.itemsize))
