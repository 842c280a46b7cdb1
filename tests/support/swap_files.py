"""Lets ZeRO-3 offload to "NVMe" where libaio and a compiler are missing.

Only the kernel that moves bytes is replaced. What is swapped, named, saved and loaded is DeepSpeed's own.
"""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch


class _Handle:
    def __init__(self, *_args, **_kwargs):
        self._pending = 0
        self._pinned = set()

    def new_cpu_locked_tensor(self, numel, like):
        tensor = torch.zeros(numel, dtype=like.dtype)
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


def swapping_to_files():
    """With DS_GUARD_TEST_AIO=1, DeepSpeed builds and uses its real kernel."""
    from deepspeed.ops.op_builder import AsyncIOBuilder

    if os.environ.get("DS_GUARD_TEST_AIO"):
        return contextlib.nullcontext()
    return mock.patch.object(AsyncIOBuilder, "load", lambda *_, **__: SimpleNamespace(aio_handle=_Handle))
