"""Reads the other ranks' heartbeats, and reports a hang or a slow rank. It needs no supervisor."""

from __future__ import annotations

import logging
from typing import Literal

from ds_guard.escaping import printable
from ds_guard.events.models import NoticeEvent
from ds_guard.events.redaction import redact_text
from ds_guard.liveness.hangs import Beats, Diagnosis, diagnose, name_ranks
from ds_guard.liveness.heartbeats import Heartbeat, HeartbeatReader, heartbeat_file
from ds_guard.liveness.stacks import outline_of, shows_training
from ds_guard.runtime.reporting.recorder import event_writers
from ds_guard.runtime.supervision.pace import slow_ranks
from ds_guard.runtime.supervision.standstill import Standstill
from ds_guard.runtime.supervision.watch_settings import WatchSettings

logger = logging.getLogger("ds_guard")

_LONGEST_TOLERATED_SECONDS = 300.0
_MAX_SLOW_RANKS = 8


class HangReporter:
    """The lowest rank that still has a heartbeat speaks for all, once in each standstill."""

    def __init__(self, settings: WatchSettings) -> None:
        self._settings = settings
        self._tolerated = 0.0
        self._has_reported = self._has_mentioned = False
        self._next_look = 0.0
        self._suspicion: tuple[str, list[int]] | None = None

    def look(self, own: Heartbeat, standstill: Standstill, usual_step: float | None) -> None:
        seconds, reader = standstill.seconds, standstill.reader
        if self._has_reported or seconds < self._next_look:
            return
        self._next_look = 1.05 * seconds  # a long save must not be met with constant reading
        if not self._speaks_for_all(own.rank, reader):
            return
        reader.read(range(own.world_size))
        beats, silent = {**reader.beats, own.rank: own}, reader.silent_ranks() - {own.rank}
        if not all(beat.is_overdue or rank in silent for rank, beat in beats.items()):
            return
        diagnosis = diagnose(beats, silent)
        # The ranks add to their heartbeats at different moments, so a first look may see only a part.
        earlier, self._suspicion = self._suspicion, (diagnosis.kind, diagnosis.shown_ranks)
        if earlier != self._suspicion:
            return
        if diagnosis.has_slow_work and diagnosis.kind != "stuck":
            if diagnosis.has_waits and seconds >= self._settings.slow_work_seconds(usual_step):
                self._mention_wait(diagnosis, seconds)
        elif self._is_hang(diagnosis, beats, seconds, usual_step):
            self._has_reported = True
            length = f", which usually takes {usual_step:.2g} s" if usual_step else ""
            step = min(beat.step for rank, beat in beats.items() if rank not in silent)
            lines = [f"{diagnosis.cause}; no progress for {seconds:.0f} s in step {step + 1}{length}"]
            lines += diagnosis.details
            for rank, stack in diagnosis.stacks.items():
                # A waiting rank stands deep inside DeepSpeed, which says nothing of the cause.
                is_cause = rank == diagnosis.shown_ranks[0] and diagnosis.kind != "stuck"
                lines += [f"rank {rank}:", (stack if is_cause else outline_of(stack)).rstrip()]
            _report(self._settings, "hang", lines, step, [] if diagnosis.rank is None else [diagnosis.rank])

    def end_standstill(self, seconds: float) -> None:
        """A pause that has ended once is likely to come again, as an upload does."""
        if self._has_reported:
            logger.warning("ds_guard: the run went on after %.0f s", seconds)
            self._tolerated = min(2 * seconds, _LONGEST_TOLERATED_SECONDS, self._settings.stall_timeout / 2)
        self._has_reported = self._has_mentioned = False
        self._next_look, self._suspicion = 0.0, None

    def _is_hang(self, diagnosis: Diagnosis, beats: Beats, seconds: float, usual_step: float | None) -> bool:
        if diagnosis.kind == "stuck":
            return True
        if seconds < self._tolerated:
            return False
        has_waited_long = seconds >= self._settings.unclear_seconds(usual_step)
        is_starting = any(beat.phase == "start-up" for beat in beats.values())
        if diagnosis.kind == "late":
            return has_waited_long or not is_starting
        # The script may have gone on to other work. Under the supervisor, that would end the attempt.
        is_training = self._settings.is_supervised or any(shows_training(one.stack) for one in beats.values())
        return has_waited_long and is_training and not is_starting

    def _mention_wait(self, diagnosis: Diagnosis, seconds: float) -> None:
        """No event, as the run may well be healthy. If the collective times out, the log says why."""
        if not self._has_mentioned:
            self._has_mentioned = True
            cause = printable(redact_text(diagnosis.cause))
            logger.warning("ds_guard: work outside the training step has taken %.0f s: %s", seconds, cause)

    def _speaks_for_all(self, own_rank: int, reader: HeartbeatReader) -> bool:
        for rank in range(own_rank):
            reader.read([rank])
            # One that exists but has not been read was in the middle of a write.
            is_there = rank in reader.beats or heartbeat_file(self._settings.directory, rank).exists()
            if is_there and not reader.is_silent(rank):
                return False
        return True


class SlowRankReporter:
    """Names each slow rank once."""

    def __init__(self, settings: WatchSettings) -> None:
        self._settings = settings
        self._named: set[int] = set()

    def look(self, own: Heartbeat) -> None:
        reader = HeartbeatReader(self._settings.directory, self._settings.pulse_seconds)
        reader.read(range(own.world_size))
        paces = {rank: beat.pace for rank, beat in reader.beats.items() if beat.pace}
        found = slow_ranks(paces) if paces else {}
        if ranks := [rank for rank in found if rank not in self._named]:
            self._named.update(ranks)
            lines = [found[ranks[0]], *([f"also slow: {name_ranks(ranks[1:])}"] if ranks[1:] else [])]
            _report(self._settings, "slow-rank", lines, own.step, ranks[:_MAX_SLOW_RANKS])


def _report(
    settings: WatchSettings,
    topic: Literal["hang", "slow-rank"],
    lines: list[str],
    step: int,
    ranks: list[int],
) -> None:
    message = redact_text("\n".join(lines))
    logger.warning("ds_guard: %s", "\n  ".join(map(printable, message.split("\n"))))
    for writer in event_writers(settings.run_dir):
        writer.write(NoticeEvent(step=step, topic=topic, message=message, ranks=ranks))
