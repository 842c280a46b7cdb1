"""Watches the Python code that a replay runs, so that its changes can be undone."""

from __future__ import annotations

import gc
import io
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from ds_guard.runtime.adapters import replaying
from ds_guard.runtime.adapters.modules import global_hooks
from ds_guard.runtime.diagnosis.undo.reach import Reach, is_library, names_used
from ds_guard.runtime.diagnosis.undo.threads import CHANGES_A_CONTAINER, find_other_threads_writes
from ds_guard.runtime.diagnosis.undo.values import Budget, IrreversibleError

# What these do is no part of the model, and must not be undone by halves.
_PASSED_OVER = ("importlib", "_frozen_importlib", "logging", "warnings", "linecache", "traceback")
_LEAVES_THE_PROCESS = {
    "talks to another thread or process": (
        "queue",
        "concurrent",
        "multiprocessing.connection",
        "multiprocessing.queues",
        "multiprocessing.synchronize",
        "subprocess",
        "socket",
    ),
    "writes a file": ("torch.serialization",),
    "logs to a tracker": (
        "wandb",
        "tensorboard",
        "tensorboardX",
        "torch.utils.tensorboard",
        "mlflow",
        "comet_ml",
    ),
    "communicates outside torch": ("deep_ep", "horovod"),
}


def why_code_cannot_be_watched() -> str | None:
    return None if sys.getprofile() is None else "a profiler is running, and a replay needs its hook"


class PythonState:
    """Python's profile hook announces each function before it runs, which is when its reach is saved."""

    def __init__(self, budget: Budget, engine: Any) -> None:
        self._engine = engine
        self.others = find_other_threads_writes()
        self._reach = Reach(budget)
        self.add_restore = self._reach.add_restore
        self._entered: dict[int, CodeType] = {}
        self._passing_over: FrameType | None = None
        handlers = (signal.getsignal(number) for number in signal.valid_signals())
        self._signal_handlers = {getattr(getattr(h, "func", h), "__code__", None) for h in handlers}
        self._refusal: BaseException | None = None

    @contextmanager
    def kept(self, roots: Iterable[tuple[str, Any]]) -> Iterator[None]:
        """What the watched code has changed is put back when the block ends."""
        try:
            self._reach.follow([*roots, ("a global hook", global_hooks())])
            yield
        finally:
            self._reach.restore(self.others.containers, self.others.attributes)

    @contextmanager
    def watching(self) -> Iterator[None]:
        # A finalizer would be taken for the model's code. Backward must stay on the thread that has the hook.
        collects_garbage = gc.isenabled()
        gc.disable()
        with torch.autograd.set_multithreading_enabled(False):
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(None)
                if collects_garbage:
                    gc.enable()
        self.check()

    def check(self) -> None:
        """An error also removes the hook, so one that was swallowed must still end the replay."""
        if self._refusal is not None:
            raise self._refusal

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._passing_over is not None:
            if event == "return" and frame is self._passing_over:
                self._passing_over = None
            return
        try:
            if event == "call" and id(frame.f_code) not in self._entered:
                self._on_call(frame)
            elif event == "c_call":
                self._on_builtin_call(function)
        except BaseException as refusal:
            self._refusal = refusal
            raise

    def _on_builtin_call(self, function: Any) -> None:
        if function is io.open:
            raise IrreversibleError("opens a file")
        if id(function.__self__) in self.others.containers and function.__name__ in CHANGES_A_CONTAINER:
            raise IrreversibleError("changes a container that another thread changes too")

    def _on_call(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code in self._signal_handlers:
            self._reach.left_alone |= names_used(code, "STORE_GLOBAL", "STORE_ATTR")
        if code in self._signal_handlers or (module.startswith(_PASSED_OVER) and is_library(module)):
            self._passing_over = frame
            return
        for effect, packages in _LEAVES_THE_PROCESS.items():
            if any(module == package or module.startswith(f"{package}.") for package in packages):
                raise IrreversibleError(effect)
        if (module, code.co_name) == ("torch.cuda.graphs", "replay"):
            raise IrreversibleError("runs a CUDA graph that was captured by hand")
        if module.startswith("torch.distributed") and code.co_name in ("new_group", "split_group"):
            raise IrreversibleError("makes a process group")
        if module in replaying.ENTRIES_TO_AN_ENGINE:
            # The same code serves every engine, so each call is looked at.
            if replaying.disturbs_another_engine(frame, self._engine):
                raise IrreversibleError("calls another DeepSpeed engine")
            return
        self._entered[id(code)] = code
        if not is_library(module):
            self._reach.enter(code, frame.f_globals, frame)
