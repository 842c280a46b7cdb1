"""Delivers SIGUSR1 and SIGUSR2, a scheduler's warning of pre-emption, and tells if a job left for one."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import psutil

from ds_guard.liveness.plan import Plan
from ds_guard.ops.supervisor import handlers
from ds_guard.ops.supervisor.distant import post_signal, read_heartbeats
from ds_guard.ops.supervisor.processes import is_running, send

# A job may finish the step that it is in, and still be leaving.
_STEPS_TO_TRAIN_ON = 2
# A scheduler that signals every process has ended those without a handler by then.
_UNHANDLED_SECONDS = 2.0
_LAPSE_SECONDS = 3600.0


@dataclass
class _Warning:
    number: int
    step: int
    time: float = field(default_factory=time.monotonic)
    is_held: bool = True
    """Until the next step, because a process that is starting has not set its handler yet."""
    processes: set[psutil.Process] = field(default_factory=set)
    distant_ranks: set[int] = field(default_factory=set)
    has_other_nodes: bool = False
    """The scheduler may have warned them itself."""
    outlived_by: float = 0.0
    """For how many seconds after it every rank was seen to run."""

    @property
    def has_arrived(self) -> bool:
        return bool(self.processes or self.distant_ranks)


class Preemption:
    """One attempt's warnings."""

    def __init__(self, plan: Plan, grace: float, say: Callable[[str], None]) -> None:
        self._plan = plan
        self._grace = grace
        self._say = say
        self._warnings: list[_Warning] = []
        self._step = 0
        self._stepped_at = 0.0

    def add(self, number: int, step: int) -> None:
        self._say(f"{signal.Signals(number).name} goes to the training processes that handle it")
        self._warnings.append(_Warning(number, step))

    def deliver(
        self, members: list[psutil.Process], ranks: Collection[psutil.Process], step: int, lag: float
    ) -> None:
        """`lag` is how long ago the job may have been at `step`."""
        now = time.monotonic()
        if step != self._step:
            self._step, self._stepped_at = step, now
        for warning in (warning for warning in self._warnings if warning.is_held):
            if members and all(map(is_running, ranks)):
                warning.outlived_by = now - warning.time
            self._deliver(warning, members, ranks)
            if now - warning.time < lag:
                warning.step = step
            elif step > warning.step or now - warning.time > _LAPSE_SECONDS:
                warning.is_held = False
                if not warning.has_arrived:
                    self._say(f"no process handles {signal.Signals(warning.number).name}; training goes on")

    def is_being_handled(self) -> bool:
        return any(is_running(process) for warning in self._warnings for process in warning.processes)

    def reason_to_leave(self, step: int, is_complete: bool, has_failed: bool) -> int | None:
        """The warning that explains why the job has left. Some jobs only save on one, and train on."""
        for warning in reversed(self._warnings):
            has_trained_on = step >= warning.step + _STEPS_TO_TRAIN_ON
            if warning.has_arrived or warning.has_other_nodes:
                has_crashed_later = has_failed and self._stepped_at - warning.time > self._grace
                has_passed = has_trained_on and (is_complete or has_crashed_later)
            else:
                has_passed = has_trained_on or warning.outlived_by > _UNHANDLED_SECONDS
            if not has_passed and time.monotonic() - warning.time < _LAPSE_SECONDS:
                return warning.number
        return None

    def _deliver(
        self, warning: _Warning, members: list[psutil.Process], ranks: Collection[psutil.Process]
    ) -> None:
        directory, known = self._plan.heartbeat_dir, set(ranks)
        by_pid = {process.pid: process for process in (*known, *members)}
        for beat in read_heartbeats(directory):
            if beat.is_local and beat.pid in by_pid:
                known.add(by_pid[beat.pid])
            elif beat.rank not in warning.distant_ranks and post_signal(directory, beat, warning.number):
                warning.distant_ranks.add(beat.rank)
        warning.has_other_nodes |= any(map(handlers.reaches_other_nodes, members))
        catching = [process for process in members if handlers.catches(process, warning.number)]
        chosen = handlers.training_processes(catching, known)
        if not all(map(is_running, warning.processes)):  # its workers are now nobody's children
            chosen = [process for process in chosen if process in known]
        if not chosen and not warning.has_arrived:
            chosen = handlers.acting_for_the_job(catching)
            warning.is_held = not chosen
        send([process for process in chosen if process not in warning.processes], warning.number)
        warning.processes.update(chosen)
