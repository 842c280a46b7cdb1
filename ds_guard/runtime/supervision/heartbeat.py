"""Tells the supervisor where this rank is. A step costs a few counts; a thread writes the heartbeats."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ds_guard.events.heartbeats import (
    STACK_SIGNAL,
    Heartbeat,
    Phase,
    heartbeat_file,
    stack_file,
    step_file,
)
from ds_guard.events.supervision import Plan
from ds_guard.runtime.callbacks import BackwardPass, Callback, CheckpointCall, ForwardCall

_STACK_FRAMES = 40


class HeartbeatWriter:
    """One for the process, shared by its engines."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self._plan = plan
        self._beat = Heartbeat(rank=rank, host=socket.gethostname(), pid=os.getpid())
        self._lock = threading.RLock()
        self._training_thread = threading.get_ident()
        self._marks = 0
        self._marks_in_step = 0
        self._step = 0
        self._declared: Phase | None = None
        self._until_next_step: Phase | None = "start-up"
        self._trained_module: Callable[[], Any] = lambda: None
        self._trains_in_train_mode = True
        self._forward_without_grad = False

    def start(self) -> None:
        self._plan.heartbeat_dir.mkdir(parents=True, exist_ok=True)
        # For a rank that is frozen or holds the GIL, so that the thread cannot report its stack.
        self._stack_file = stack_file(self._plan.heartbeat_dir, self._beat.rank).open("w")
        # All threads, because the kernel hands the signal to whichever it likes.
        faulthandler.register(STACK_SIGNAL, self._stack_file, all_threads=True)
        self._step_file = step_file(self._plan.heartbeat_dir, self._beat.rank).open("wb", buffering=0)
        self._write()
        threading.Thread(target=self._run, name="ds_guard-heartbeat", daemon=True).start()
        atexit.register(self.pause, "finishing")

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        outer, self._declared = self._declared, phase
        self.mark()
        self._write()  # at once: the work that follows may starve the thread
        try:
            yield
        finally:
            self._declared = outer
            self.mark()

    def pause(self, phase: Phase) -> None:
        """Stop the stall clock until another step is taken."""
        self._until_next_step = phase
        self._write()

    def expect_start_up(self) -> None:
        self._until_next_step = "start-up"

    def mark(self) -> None:
        """Count an entry to the engine, or a return from it."""
        self._marks += 1
        self._marks_in_step += not self._forward_without_grad

    def mark_forward(self, module: torch.nn.Module) -> None:
        # In eval mode the module itself tells when evaluation is over.
        in_training_mode = module.training == self._trains_in_train_mode
        self._forward_without_grad = in_training_mode and not torch.is_grad_enabled()
        self.mark()

    def mark_training(self) -> None:
        self._forward_without_grad = False
        self.mark()

    def note_step(self, engine: Any) -> None:
        self._step = engine.global_steps
        self._marks_in_step = 0
        with contextlib.suppress(OSError):
            os.pwrite(self._step_file.fileno(), int(self._step).to_bytes(8, "little"), 0)
        self._training_thread = threading.get_ident()
        self._trained_module = weakref.ref(engine.module)
        self._trains_in_train_mode = engine.module.training
        if self._until_next_step:
            self._until_next_step = None
            self._write()  # a rank that freezes soon after must not be taken for one still starting

    def _phase(self) -> Phase:
        if phase := self._declared or self._until_next_step:
            return phase
        module = self._trained_module()
        if module is None:
            return "finishing"
        if self._forward_without_grad or (self._trains_in_train_mode and not module.training):
            return "evaluation"
        return "training"

    def _run(self) -> None:
        while True:
            marks = self._marks
            time.sleep(self._plan.pulse_seconds)
            self._write(stack=self._stack() if marks == self._marks else None)

    def _stack(self) -> str | None:
        frame = sys._current_frames().get(self._training_thread)  # noqa: SLF001
        return "".join(traceback.format_stack(frame, _STACK_FRAMES)) if frame else None

    def _write(self, stack: str | None = None) -> None:
        beat = self._beat
        if beat.pid != os.getpid():  # a forked data loader worker
            return
        with self._lock, contextlib.suppress(OSError, ValueError):
            beat.pulse += 1
            beat.phase, beat.step, beat.stack = self._phase(), self._step, stack
            beat.training_thread = self._training_thread
            beat.marks, beat.marks_in_step = self._marks, self._marks_in_step
            # No fsync: it could wait behind a whole checkpoint, and a heartbeat need not survive a crash.
            path = heartbeat_file(self._plan.heartbeat_dir, beat.rank)
            temporary = path.with_suffix(".tmp")
            temporary.write_text(beat.model_dump_json(), encoding="utf-8")
            temporary.replace(path)


_writer: HeartbeatWriter | None = None


def current_heartbeat() -> HeartbeatWriter | None:
    return _writer


def start_heartbeat(plan: Plan, rank: int) -> HeartbeatWriter:
    """The process's writer, which the first engine starts."""
    global _writer
    if _writer is None:
        writer = HeartbeatWriter(plan, rank)
        writer.start()
        _writer = writer
    return _writer


class EngineHeartbeat(Callback):
    """Tells the writer of one engine's calls, which all ranks make in the same order."""

    def __init__(self, engine: Any, writer: HeartbeatWriter) -> None:
        self._engine = engine
        self._writer = writer
        writer.expect_start_up()

    def before_forward(self, call: ForwardCall) -> None:
        if call.through_engine:
            self._writer.mark_forward(self._engine.module)

    def after_forward(self, call: ForwardCall) -> None:
        if call.through_engine:
            self._writer.mark()

    def before_backward(self, backward: BackwardPass) -> None:
        if backward.through_engine:
            self._writer.mark_training()

    def after_backward(self, backward: BackwardPass) -> None:
        if backward.through_engine:
            self._writer.mark()

    @contextlib.contextmanager
    def around_step(self) -> Iterator[None]:
        steps_before = self._engine.global_steps
        self._writer.mark_training()
        yield
        self._writer.mark()
        if self._engine.global_steps != steps_before:
            self._writer.note_step(self._engine)

    def around_pipeline_evaluation(self) -> contextlib.AbstractContextManager[None]:
        return self._writer.during("evaluation")

    def around_save(self, call: CheckpointCall) -> contextlib.AbstractContextManager[None]:
        return self._writer.during("saving")

    def around_load(self, call: CheckpointCall) -> contextlib.AbstractContextManager[None]:
        return self._writer.during("start-up")
