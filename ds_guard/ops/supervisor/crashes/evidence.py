"""Keeps what would explain a crash. Nothing is parsed while the run is healthy."""

from __future__ import annotations

import contextlib
import re
import time
from collections import deque
from pathlib import Path

from ds_guard.liveness.plan import RankError
from ds_guard.logs.printed import read_printed, read_traceback
from ds_guard.ops.supervisor.crashes.blame import Evidence
from ds_guard.ops.supervisor.distant import read_heartbeats
from ds_guard.ops.supervisor.ranks import Death, LocalRanks

_MAX_KEPT_BYTES = 8 * 2**20
_BYTES_TO_KEEP_A_PIECE = 150
# A step is seen some seconds after it was taken. An error from longer before it did not end the run.
_STEP_LAG_SECONDS = 10.0
# The kernel counts the whole machine's kills, so only a recent one can be this crash's.
_OOM_KILL_SECONDS = 120.0
_VMSTAT = Path("/proc/vmstat")


class EvidenceKeeper:
    def __init__(self, directory: Path, ranks: LocalRanks) -> None:
        self._directory = directory
        self._ranks = ranks
        self._output: deque[tuple[float, int, bytes]] = deque()
        self._kept_bytes = 0
        self._step = 0
        self._since = 0.0
        self._oom_kills = _count_oom_kills()
        self._oom_kill_at = 0.0

    def hear(self, stream: int, data: bytes) -> None:
        output, now = self._output, time.time()
        output.append((now, stream, data))
        self._kept_bytes += len(data) + _BYTES_TO_KEEP_A_PIECE
        while self._kept_bytes > _MAX_KEPT_BYTES or output[0][0] < min(self._since, now):
            self._kept_bytes -= len(output.popleft()[2]) + _BYTES_TO_KEEP_A_PIECE

    def look(self, step: int) -> None:
        if step != self._step:
            self._step, self._since = step, time.time() - _STEP_LAG_SECONDS
        self._look_for_oom_kills()

    def gather(self, exit_code: int | None) -> Evidence:
        self._look_for_oom_kills()
        printed = read_printed(self._text())
        printed.has_oom_kill |= self._oom_kill_at > max(self._since, time.time() - _OOM_KILL_SECONDS)
        recorded = [error for one in self._recorded() for error in read_traceback(one.traceback, one.rank)]
        printed.errors[:0] = recorded
        ranks = {*self._ranks.expected, *(beat.rank for beat in read_heartbeats(self._directory))}
        return Evidence(printed, exit_code, ranks, self._deaths(), has_launcher=bool(self._ranks.processes))

    def _deaths(self) -> list[Death]:
        deaths = [death for death in self._ranks.deaths if death.time >= self._since]
        unseen = self._ranks.expected - set(self._ranks.processes.values())
        if self._step or not unseen:
            return deaths
        # They ended before the first look, in an order that is unknown.
        return [Death(min(unseen), None, 0.0), *deaths] if len(unseen) == 1 else []

    def _text(self) -> str:
        recent = [(stream, data) for heard, stream, data in self._output if heard >= self._since]
        streams = (b"".join(data for stream, data in recent if stream == wanted) for wanted in (1, 2))
        return b"\n".join(streams).decode(errors="replace")

    def _recorded(self) -> list[RankError]:
        errors = []
        with contextlib.suppress(OSError):
            for path in self._directory.glob("*.error"):
                with contextlib.suppress(OSError, ValueError):
                    errors.append(RankError.model_validate_json(path.read_bytes()))
        return sorted((error for error in errors if error.time >= self._since), key=lambda error: error.time)

    def _look_for_oom_kills(self) -> None:
        if (count := _count_oom_kills()) > self._oom_kills:
            self._oom_kills, self._oom_kill_at = count, time.time()


def _count_oom_kills() -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", _VMSTAT.read_text(), re.MULTILINE):
            return int(match[1])
    return 0
