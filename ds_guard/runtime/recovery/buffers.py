"""Remembers a model's buffers as a step begins, so that a skip can undo what its forward did to them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from ds_guard.runtime.tensors.stats import is_finite

# Larger buffers are caches and masks as a rule. They are copied again only when torch saw them change.
_SMALL_BYTES = 2**20


@dataclass
class _Kept:
    table: dict[str, Tensor | None]
    name: str
    buffer: Tensor
    copy: Tensor
    version: int

    def restore(self) -> None:
        # A forward may have bound the name to a new tensor, or resized this one.
        self.table[self.name] = self.buffer
        if self.buffer.shape != self.copy.shape:
            self.buffer.data = self.copy.clone()
        elif not torch.equal(self.buffer, self.copy):
            self.buffer.copy_(self.copy)


class BufferKeeper:
    def __init__(self, model: Module, max_bytes: int) -> None:
        self._owners = [module for module in model.modules() if module._buffers]
        self._max_bytes = max_bytes
        self._kept: dict[tuple[int, str], _Kept] = {}
        self._captured = False

    def __bool__(self) -> bool:
        return bool(self._owners)

    def capture(self) -> None:
        """Call before each forward; only the first call of a step copies."""
        if self._captured or not self._owners:
            return
        self._captured = True
        with torch.no_grad():
            self._kept = self._copy_all(self._kept)

    def _copy_all(self, earlier: dict[tuple[int, str], _Kept]) -> dict[tuple[int, str], _Kept]:
        kept, stale, room = {}, [], self._max_bytes
        for place, module in enumerate(self._owners):
            for name, buffer in module._buffers.items():
                if (
                    buffer is None
                    or buffer.layout is not torch.strided
                    or buffer.is_meta
                    or buffer.is_inference()
                ):
                    continue
                large = buffer.nbytes > _SMALL_BYTES
                if large:
                    if name in module._non_persistent_buffers_set or buffer.nbytes > room:
                        continue
                    room -= buffer.nbytes
                entry = earlier.get((place, name))
                if entry is None or entry.buffer is not buffer or entry.copy.shape != buffer.shape:
                    entry = _Kept(module._buffers, name, buffer, buffer.detach().clone(), buffer._version)
                elif not large or entry.version != buffer._version:
                    entry.version = buffer._version
                    stale.append(entry)
                kept[place, name] = entry
        if stale:
            torch._foreach_copy_([entry.copy for entry in stale], [entry.buffer for entry in stale])
        return kept

    @torch.no_grad()
    def restore(self) -> None:
        for entry in self._kept.values() if self._captured else ():
            entry.restore()

    @torch.no_grad()
    def restore_poisoned(self) -> None:
        for entry in self._kept.values() if self._captured else ():
            now = entry.table.get(entry.name)
            if now is not None and not is_finite(now) and is_finite(entry.copy):
                entry.restore()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Within the block the buffers are those of the step's start; after it, as they were before it."""
        with torch.no_grad():
            present = self._copy_all({})
        self.restore()
        try:
            yield
        finally:
            with torch.no_grad():
                for entry in present.values():
                    entry.restore()

    def end_step(self) -> None:
        self._captured = False
