"""Tells the supervisor and the other ranks where this rank is. A step costs a few counts; a thread writes."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from typing import IO, Any

from ds_guard.liveness.heartbeats import (
    STACK_SIGNAL,
    Heartbeat,
    HeartbeatFile,
    ModuleCalls,
    Phase,
    stack_file,
    step_file,
)
from ds_guard.runtime.adapters.module_order import ModuleOrder
from ds_guard.runtime.callbacks import BackwardPass, Callback, CheckpointCall, ForwardCall, Step
from ds_guard.runtime.collectives import group_size, own_rank
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.supervision.position import Position
from ds_guard.runtime.supervision.watch import Watch
from ds_guard.runtime.supervision.watch_settings import WatchSettings

_JOIN_SECONDS = 2.0


class HeartbeatWriter:
    """Writes the process's heartbeat, from a thread that runs while any of its engines is open."""

    def __init__(self, settings: WatchSettings) -> None:
        self.settings = settings
        self.position = Position()
        self._identity = Heartbeat(
            rank=own_rank(), host=socket.gethostname(), pid=os.getpid(), world_size=group_size()
        )
        self._file = HeartbeatFile(settings.directory, own_rank())
        self._has_files = False
        self._step_file: IO[bytes] | None = None
        self._lock = threading.RLock()
        self._engines: weakref.WeakSet[EngineHeartbeat] = weakref.WeakSet()
        self._watch = Watch(settings, own_rank(), self.position, self._module_calls)
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()

    def attach(self, engine: EngineHeartbeat) -> None:
        self._engines.add(engine)
        self.position.until_next_step = "start-up"
        if self._thread is None:
            self._stopped = threading.Event()
            self._thread = threading.Thread(
                target=self._run, args=(self._stopped,), name="ds_guard-heartbeat", daemon=True
            )
            self._thread.start()
            # A thread that is inside torch when the interpreter ends would abort the process.
            atexit.register(self.stop)
        self._write()

    def detach(self, engine: EngineHeartbeat) -> None:
        self._engines.discard(engine)
        if not self._engines:
            self.stop()

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is None or self._identity.pid != os.getpid():
            return
        atexit.unregister(self.stop)
        self._stopped.set()
        if thread is not threading.current_thread():  # the collector may close an engine from any thread
            thread.join(_JOIN_SECONDS)
        self.pause("finishing")

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        """Declare a phase. Both ends are written at once, as the work after either may starve the thread."""
        position = self.position
        outer, position.declared = position.declared, phase
        position.mark()
        self._write()
        try:
            yield
        finally:
            position.declared = outer
            position.mark()
            self._write()

    def pause(self, phase: Phase) -> None:
        """Stop the stall clock until another step is taken."""
        self.position.until_next_step = phase
        self._write()

    def note_step(self, engine: Any) -> None:
        was_paused = self.position.until_next_step
        self.position.note_step(engine)
        if self._step_file is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._step_file.fileno(), int(engine.global_steps).to_bytes(8, "little"), 0)
        if was_paused:
            self._write()  # a rank that freezes soon after must not be taken for one still starting

    def _open_files(self) -> None:
        directory, rank = self.settings.directory, self._identity.rank
        directory.mkdir(parents=True, exist_ok=True)
        if self.settings.is_supervised or self._identity.world_size > 1:
            # For a rank that holds the GIL. The handler keeps the file open, and uses all threads because
            # the kernel hands the signal to whichever it likes.
            faulthandler.register(STACK_SIGNAL, stack_file(directory, rank).open("w"), all_threads=True)
        if self.settings.is_supervised:
            self._step_file = step_file(directory, rank).open("wb", buffering=0)
        self._has_files = True

    def _module_calls(self, is_fetching: bool) -> ModuleCalls | None:
        """Return the module calls of the engine that was called last."""
        latest = max(self._engines, key=lambda engine: engine.called_at, default=None)
        return latest.module_order.read(is_fetching) if latest and latest.module_order else None

    def _run(self, stopped: threading.Event) -> None:
        while not stopped.wait(self.settings.pulse_seconds):
            with never_failing("watching for hangs"):
                self._watch.pulse(self._write)

    def _write(self, **findings: Any) -> Heartbeat | None:
        """Write a heartbeat and return it, or None. A disk that is full may have room again later."""
        identity, position = self._identity, self.position
        if identity.pid != os.getpid():  # a forked data loader worker
            return None
        with self._lock, contextlib.suppress(OSError, ValueError):
            if not self._has_files:
                self._open_files()
            identity.pulse += 1
            beat = identity.model_copy(update=findings)
            beat.phase, beat.step, beat.training_thread = position.phase(), position.step, position.thread
            beat.marks, beat.marks_in_step = position.marks, position.marks_in_step
            beat.is_closed, beat.pace = self._thread is None, self._watch.pace
            beat.transfers = self._watch.transfers
            self._file.write(beat)
            return beat
        return None


_writer: HeartbeatWriter | None = None


def current_heartbeat() -> HeartbeatWriter | None:
    return _writer


def heartbeat_for(settings: WatchSettings) -> HeartbeatWriter:
    """Return the process's writer. An engine with another run directory begins another run."""
    global _writer
    if _writer is None or _writer.settings != settings:
        if _writer is not None:
            _writer.stop()
        _writer = HeartbeatWriter(settings)
    return _writer


class EngineHeartbeat(Callback):
    """Tells the writer of one engine's calls."""

    def __init__(self, engine: Any, writer: HeartbeatWriter, module_order: ModuleOrder | None) -> None:
        self._engine = engine
        self._writer = writer
        self._position = writer.position
        self.module_order = module_order
        self.called_at = 0
        writer.attach(self)

    def before_forward(self, call: ForwardCall) -> None:
        self._position.mark_forward(self._engine.module, call.through_engine)
        self.called_at = self._position.marks

    def after_forward(self, call: ForwardCall) -> None:
        self._position.mark(call.through_engine)

    def before_backward(self, backward: BackwardPass) -> None:
        self._position.mark_training(backward.through_engine)

    def after_backward(self, backward: BackwardPass) -> None:
        self._position.mark(backward.through_engine)

    def before_update(self, step: Step) -> None:
        self._position.mark_training()

    def after_update(self, step: Step) -> None:
        self._writer.note_step(self._engine)

    def around_pipeline_evaluation(self) -> contextlib.AbstractContextManager[None]:
        return self._writer.during("evaluation")

    def around_save(self, call: CheckpointCall) -> contextlib.AbstractContextManager[None]:
        return self._writer.during("saving")

    def around_load(self, call: CheckpointCall) -> contextlib.AbstractContextManager[None]:
        return self._writer.during("start-up")

    def close(self) -> None:
        if self.module_order:
            self.module_order.close()
        self._writer.detach(self)
