"""What the heartbeat's thread does at each pulse."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

import psutil

from ds_guard.liveness.heartbeats import Heartbeat, Pace
from ds_guard.liveness.transfers import WAIT_BEFORE_MEASURING, TransferMeter
from ds_guard.runtime.adapters.process_groups import read_groups
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.supervision.pace import MIN_SAMPLES, take_pace
from ds_guard.runtime.supervision.peers import HangReporter, SlowRankReporter
from ds_guard.runtime.supervision.position import Position
from ds_guard.runtime.supervision.standstill import ReadModules, Standstill
from ds_guard.runtime.supervision.watch_settings import WatchSettings

_PULSES_BETWEEN_PACES = 30
# The other ranks' paces may come a little later than this rank's.
_COMPARISONS_AFTER_PULSES = (1, 4)


class Watch:
    """Writes where this rank is. Once it has stood still for too long, it looks at the others."""

    def __init__(self, settings: WatchSettings, rank: int, position: Position, modules: ReadModules) -> None:
        self.pace: Pace | None = None
        self.transfers = 0
        self._settings = settings
        self._rank = rank
        self._position = position
        self._modules = modules
        self._hangs, self._slow_ranks = HangReporter(settings), SlowRankReporter(settings)
        self._standstill = Standstill(settings, rank)
        self._marks = -1
        self._marked_at = time.monotonic()
        self._meter: TransferMeter | None = None
        self._issued: list[int] | None = None
        self._pulsed_at = time.monotonic()
        self._pulses_since_pace = _PULSES_BETWEEN_PACES

    def pulse(self, write: Callable[..., Heartbeat | None]) -> None:
        usual = self._position.usual_step_seconds()
        findings: dict[str, Any] = {}
        with never_failing("finding where this rank stands"):
            findings = self._look_at_self(self._settings.hang_seconds(usual))
        with never_failing("measuring the data that this rank moves"):
            self._measure_transfers()
        self._update_pace(usual)
        beat = write(**findings)
        if beat and (records := self._standstill.read_records(beat, self._modules)):
            beat = write(**findings | records)
        # A rank that cannot write must expect that the others cannot either.
        if beat is None or not self._settings.reports:
            return
        if beat.is_overdue:
            self._hangs.look(beat, self._standstill, usual)
        elif self._rank == 0 and self._pulses_since_pace in _COMPARISONS_AFTER_PULSES:
            self._slow_ranks.look(beat)

    def _look_at_self(self, limit: float) -> dict[str, Any]:
        # Time in which the whole process was suspended is not held against the run.
        now = time.monotonic()
        elapsed, self._pulsed_at = min(now - self._pulsed_at, 2 * self._settings.pulse_seconds), now
        marks, self._marks = self._marks, self._position.marks
        if marks != self._marks:
            self._marked_at, self._meter = now, None
            self._move_on()
            return {}
        groups = read_groups(with_flight_recorder=False)
        issued = [group.issued for group in groups.values()]
        if self._issued in (None, issued):
            self._standstill.seconds += elapsed
        else:
            self._move_on()
        self._issued = issued
        return {"groups": groups, **self._standstill.look(self._position.thread, limit)}

    def _measure_transfers(self) -> None:
        """Tell the supervisor of work between steps, for which it allows the phase timeout."""
        timeout = self._settings.stall_timeout
        if time.monotonic() - self._marked_at >= WAIT_BEFORE_MEASURING * timeout:
            self._meter = self._meter or TransferMeter(timeout)
            children = psutil.Process().children(recursive=True)
            self.transfers += self._meter.has_moved_enough([os.getpid(), *(child.pid for child in children)])

    def _move_on(self) -> None:
        self._hangs.end_standstill(self._standstill.seconds)
        self._standstill, self._issued = Standstill(self._settings, self._rank), None

    def _update_pace(self, usual: float | None) -> None:
        self._pulses_since_pace += 1
        samples = self._position.pace_samples
        if usual and self._pulses_since_pace >= _PULSES_BETWEEN_PACES and len(samples) >= MIN_SAMPLES:
            self.pace, self._pulses_since_pace = take_pace(samples, usual), 0
