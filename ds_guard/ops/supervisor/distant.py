"""Ranks that the supervisor knows only from their heartbeats, and reaches only through the run directory."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from ds_guard.liveness.heartbeats import Heartbeat
from ds_guard.liveness.plan import signal_file
from ds_guard.ops.supervisor.processes import StopRequests, is_running

# More than two of the longest pulses.
_QUIET_SECONDS = 5.0


def read_heartbeats(directory: Path) -> list[Heartbeat]:
    beats = []
    with contextlib.suppress(OSError):
        for path in sorted(directory.glob("rank-*.json")):
            with contextlib.suppress(OSError, ValueError):
                beats.append(Heartbeat.model_validate_json(path.read_bytes()))
    return beats


def post_signal(directory: Path, beat: Heartbeat, number: int) -> bool:
    """Ask a rank to send itself a signal. Returns whether the request could be written."""
    try:
        with signal_file(directory, beat.host, beat.pid).open("a", encoding="ascii") as file:
            print(signal.Signals(number).name, file=file)
    except OSError:
        return False
    return True


def wait_until_silent(
    directories: Sequence[Path], grace: float, stops: StopRequests, may_end: bool
) -> Heartbeat | None:
    """Wait for these attempts' heartbeats to stop. Returns one that does not."""
    beats = _possibly_alive(directories)
    for number, seconds in [(signal.SIGTERM, grace), (signal.SIGKILL, 2 * _QUIET_SECONDS)][: 1 + may_end]:
        deadline = time.monotonic() + seconds
        for directory, beat in beats if may_end else []:
            post_signal(directory, beat, number)
        while beats:
            stops.sleep(_QUIET_SECONDS)
            earlier, beats = beats, _possibly_alive(directories)
            if stops.received or all(one in earlier for one in beats):
                return None
            if time.monotonic() >= deadline:
                break
    return next((beat for directory, beat in beats if (directory, beat) not in earlier), None)


def _possibly_alive(directories: Sequence[Path]) -> list[tuple[Path, Heartbeat]]:
    return [(one, beat) for one in directories for beat in read_heartbeats(one) if not has_ended_here(beat)]


def has_ended_here(beat: Heartbeat) -> bool:
    with contextlib.suppress(psutil.Error):
        return beat.is_local and not is_running(psutil.Process(beat.pid))
    return beat.is_local
