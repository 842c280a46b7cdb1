"""What a rank finds out about itself while it stands still: the longer, the more."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ds_guard.liveness.heartbeats import Heartbeat, HeartbeatReader, ModuleCalls, Silence
from ds_guard.liveness.silence import SilentRank
from ds_guard.runtime.adapters.process_groups import read_groups
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.supervision.stacks import StackSampler
from ds_guard.runtime.supervision.watch_settings import WatchSettings

ReadModules = Callable[[bool], ModuleCalls | None]


class Standstill:
    """One stretch of time without a call of the model, and without a new collective."""

    def __init__(self, settings: WatchSettings, rank: int) -> None:
        self.seconds = 0.0
        self.reader = HeartbeatReader(settings.directory, settings.pulse_seconds)
        self._settings = settings
        # Whichever node a rank is on, one of its neighbours is there too.
        self._neighbours = [rank - 1, rank + 1]
        self._silent: dict[int, SilentRank] = {}
        self._stacks = StackSampler()
        self._records: dict[str, Any] = {}
        self._next_records = 0.0

    def look(self, thread: int, limit: float) -> dict[str, Any]:
        """Fields for the heartbeat. A step that is merely long must pay next to nothing for them."""
        found: dict[str, Any] = {"is_overdue": self.seconds >= limit}
        if self.seconds >= limit / 2 or self._settings.is_supervised:
            found |= {"stack": self._stacks.look(thread), "has_slow_work": self._stacks.has_slow_work}
        if self.seconds >= limit / 2:
            self.reader.read(self._neighbours)
        if found["is_overdue"]:
            found["silent_neighbours"] = self._silent_neighbours()
        return found | self._records

    def read_records(self, beat: Heartbeat, read_modules: ReadModules) -> dict[str, Any]:
        """Further fields, when they are due. A CUDA driver that is stuck would hold this up for good."""
        if not beat.is_overdue or self.seconds < self._next_records:
            return {}
        self._next_records = 2 * self.seconds
        with never_failing("reading ZeRO-3's order of modules"):
            self._records["modules"] = read_modules("in fetch_sub_module\n" in (beat.stack or ""))
        with never_failing("reading torch's flight recorder"):
            self._records["groups"] = read_groups(with_flight_recorder=True)
        return self._records

    def _silent_neighbours(self) -> list[Silence]:
        """Each is asked at one pulse, and its answer is read at the following ones."""
        self._silent = {rank: one for rank, one in self._silent.items() if self.reader.is_silent(rank)}
        answers = [answer for one in self._silent.values() if (answer := one.answer())]
        for rank in filter(self.reader.is_silent, self._neighbours):
            if rank not in self._silent:
                self._silent[rank] = SilentRank(self.reader.beats[rank], self._settings.directory)
                self._silent[rank].ask_for_stack()
        return answers
