"""Lets ZeRO-3 offload to "NVMe" where libaio and a compiler are missing.

Only the kernel that moves bytes is replaced. What is swapped, named, saved and loaded is DeepSpeed's own.
"""

import contextlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch


class _Handle:
    def __init__(self, *_args, **_kwargs):
        self._pending = 0
        self._pinned = set()

    def new_cpu_locked_tensor(self, numel, like):
        return self.pin(torch.zeros(numel, dtype=like.dtype))

    def pin(self, tensor, *_args, **_kwargs):
        self._pinned.add(tensor.untyped_storage().data_ptr())
        return tensor

    def free_cpu_locked_tensor(self, _tensor):
        return True

    def is_pinned(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._pinned

    def async_pwrite(self, tensor, path, _offset):
        Path(path).write_bytes(tensor.detach().view(torch.uint8).numpy().tobytes())
        self._pending += 1
        return 0

    def async_pread(self, tensor, path, _offset):
        tensor.detach().copy_(torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=tensor.dtype))
        self._pending += 1
        return 0

    def wait(self):
        done, self._pending = self._pending, 0
        return done


@contextlib.contextmanager
def swapping_to_files():
    from deepspeed.accelerator import get_accelerator
    from deepspeed.ops.op_builder import AsyncIOBuilder

    # Older releases ask the accelerator, not the handle, to pin their buffers.
    pins = _Handle()
    with (
        mock.patch.object(AsyncIOBuilder, "load", lambda *_, **__: SimpleNamespace(aio_handle=_Handle)),
        mock.patch.multiple(get_accelerator(), pin_memory=pins.pin, is_pinned=pins.is_pinned),
    ):
        yield
