"""Remembers a model's buffers as a step begins, so that a skip can undo what its forward did to them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from ds_guard.config.guard_config import GuardConfig
from ds_guard.runtime.adapters import foreach
from ds_guard.runtime.adapters.modules import buffer_table, is_persistent
from ds_guard.runtime.callbacks import BackwardPass, Callback, ForwardCall, Step
from ds_guard.runtime.tensors.stats import SMALL_TENSOR_BYTES, have_same_values, is_finite


@dataclass
class _Copy:
    module: Module
    name: str
    buffer: Tensor
    values: Tensor

    def restore(self) -> None:
        # A forward may have bound the name to a new tensor, or resized this one.
        buffer_table(self.module)[self.name] = self.buffer
        if not _are_alike(self.buffer, self.values):
            self.buffer.data = self.values.clone()
        elif not have_same_values(self.buffer, self.values):
            self.buffer.copy_(self.values)

    def is_poisoned(self) -> bool:
        now = buffer_table(self.module).get(self.name)
        return now is not None and not is_finite(now) and is_finite(self.values)


class _Snapshot:
    """Large buffers are caches and masks as a rule, so only the persistent ones are copied, up to a limit."""

    def __init__(self, owners: list[Module], bytes_for_large: int) -> None:
        self._owners = owners
        self._bytes_for_large = bytes_for_large
        self._copies: dict[tuple[int, str], _Copy] = {}

    @property
    def copies(self) -> Iterable[_Copy]:
        return self._copies.values()

    @torch.no_grad()
    def take(self) -> None:
        copies, stale, room = {}, [], self._bytes_for_large
        for place, module in enumerate(self._owners):
            for name, buffer in buffer_table(module).items():
                if buffer is None or not _can_copy(buffer):
                    continue
                if buffer.nbytes > SMALL_TENSOR_BYTES:
                    if not is_persistent(module, name) or buffer.nbytes > room:
                        continue
                    room -= buffer.nbytes
                copy = self._copies.get((place, name))
                if copy is None or not _are_alike(copy.values, buffer):
                    copy = _Copy(module, name, buffer, buffer.detach().clone())
                else:
                    # torch's version counter would miss a write through `.data` or by a collective.
                    copy.buffer = buffer
                    stale.append(copy)
                copies[place, name] = copy
        self._copies = copies
        # The call is fused only where all tensors have one dtype.
        for dtype in {copy.values.dtype for copy in stale}:
            alike = [copy for copy in stale if copy.values.dtype is dtype]
            foreach.copy_each([copy.values for copy in alike], [copy.buffer for copy in alike])

    @torch.no_grad()
    def restore(self) -> None:
        for copy in self._copies.values():
            copy.restore()

    @torch.no_grad()
    def restore_poisoned(self, whole_modules: bool) -> None:
        poisoned = [copy for copy in self._copies.values() if copy.is_poisoned()]
        modules = {id(copy.module) for copy in poisoned} if whole_modules else set()
        for copy in poisoned + [copy for copy in self._copies.values() if id(copy.module) in modules]:
            copy.restore()


def _can_copy(buffer: Tensor) -> bool:
    is_lazy = torch.nn.parameter.is_lazy(buffer)
    return not is_lazy and buffer.layout is torch.strided and not buffer.is_meta and not buffer.is_inference()


def _are_alike(left: Tensor, right: Tensor) -> bool:
    return (left.shape, left.dtype, left.device) == (right.shape, right.dtype, right.device)


class BufferKeeper(Callback):
    """A step begins with its first forward call that could change a buffer, with or without gradients.

    A loop may also call parts of the model, which nothing announces. What those poison goes back to how the
    last update left it. Only that does, because the loop may have set other buffers on purpose since.
    """

    def __init__(self, model: Module, settings: GuardConfig) -> None:
        self._names = {module: name for name, module in model.named_modules() if buffer_table(module)}
        self._owners = list(self._names)
        self._settings = settings
        self._at_first_call = _Snapshot(self._owners, settings.max_held_bytes)
        self._at_last_update = _Snapshot(self._owners, 0)
        self._has_begun = self._is_copied = False
        self._begin_anew()

    def before_forward(self, call: ForwardCall) -> None:
        if self._has_begun or not self._owners:
            return
        self._has_begun = any(module.training for module in self._owners)
        # In eval mode only a backward pass shows that the call was training, so the copy may be replaced.
        if self._has_begun or torch.is_grad_enabled():
            with torch.inference_mode(False):
                self._at_first_call.take()
            self._is_copied = True

    def before_backward(self, backward: BackwardPass) -> None:
        self._has_begun = self._is_copied

    def after_update(self, step: Step) -> None:
        if step.incident is not None and self._settings.on_nonfinite != "warn":
            # A routine overflow is part of a healthy fp16 run, in which DeepSpeed lets the buffers move on.
            goes_back = not step.applied and step.incident.kind != "overflow"
            if self._is_copied and not goes_back:
                self._at_first_call.restore_poisoned(whole_modules=False)
            elif self._is_copied:
                self._at_first_call.restore()
            self._at_last_update.restore_poisoned(whole_modules=goes_back)
        self._begin_anew()

    def after_weights_loaded(self) -> None:
        self._begin_anew()

    def after_rollback(self, to_step: int) -> None:
        self._begin_anew()

    def before_and_now(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each persistent floating-point buffer as the step began, and as it is."""
        return {
            f"{self._names[copy.module]}.{copy.name}".lstrip("."): (copy.values, now)
            for copy in (self._at_first_call.copies if self._is_copied else ())
            if (now := buffer_table(copy.module).get(copy.name)) is not None
            and copy.values.is_floating_point()
            and now.is_floating_point()
            and copy.values.numel()
            and now.numel()
            and is_persistent(copy.module, copy.name)
        }

    def _begin_anew(self) -> None:
        self._has_begun = self._is_copied = False
        if self._owners:
            with torch.inference_mode(False):
                self._at_last_update.take()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Within the block the buffers are those of the step's start; after it, as they were before it."""
        present = _Snapshot(self._owners, self._settings.max_held_bytes)
        present.take()
        try:
            if self._is_copied:
                self._at_first_call.restore()
            yield
        finally:
            present.restore()
