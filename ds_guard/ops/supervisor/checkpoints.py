"""The run's checkpoints between attempts: whose they are, and from which each training can resume."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.checkpoints.lineage import Lineage, Lineages
from ds_guard.checkpoints.records import is_marked_diverged, read_record
from ds_guard.checkpoints.verdicts import Verdicts, looks_good
from ds_guard.events.models import IncidentEvent
from ds_guard.liveness.plan import verdict_dir
from ds_guard.ops.supervisor.adoption import UNGUARDED, adopt_unguarded_saves, watched_directories
from ds_guard.ops.supervisor.messages import say
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.processes import StopRequests
from ds_guard.ops.supervisor.resume_point import prepare_resume
from ds_guard.ops.supervisor.runs import Run


class _InterruptedError(BaseException):
    """A signal arrived while a checkpoint was being read."""


class RunCheckpoints:
    def __init__(self, options: Options, run: Run, stops: StopRequests) -> None:
        self.resume_points: dict[str, Checkpoint] = {}
        """By lineage, in the order in which the trainings began."""
        self._options = options
        self._run = run
        self._stops = stops
        self._lineages = Lineages(options.run_dir, run.id)
        self._verdicts = Verdicts(verdict_dir(options.run_dir), self._check_for_signal)
        self._verdicts.forget_failed_loads()
        self._steps_at_start: dict[str, int] = {}
        self._read()

    @property
    def newest(self) -> Checkpoint | None:
        """Return the resume point of the training that began last."""
        return next(reversed(self.resume_points.values()), None)

    @property
    def unguarded(self) -> Checkpoint | None:
        """Return the resume point of a command without the guard."""
        return self.resume_points.get(UNGUARDED)

    @property
    def steps(self) -> dict[str, int]:
        return {lineage: checkpoint.step or 0 for lineage, checkpoint in self.resume_points.items()}

    def note_start(self) -> None:
        """Remember how far the checkpoints reach before this supervisor's first attempt."""
        self._steps_at_start = self._furthest_steps()

    def have_progressed(self) -> bool:
        """Whether they reach further now, and not only because the script has begun another training."""
        before, now = self._steps_at_start, self._furthest_steps()
        further = {lineage for lineage, step in now.items() if step > before.get(lineage, -1)}
        last = next(reversed(before), None)
        return bool(further) and (last is None or last in further or self._lineages.by_id[last].has_ended)

    def _furthest_steps(self) -> dict[str, int]:
        steps = {}
        with contextlib.suppress(OSError):
            for lineage in self._read():
                own = (one for one in self._lineages.checkpoints_of(lineage) if not is_marked_diverged(one))
                if whole := next((one for one in own if read_record(one) or looks_good(one)), None):
                    steps[lineage.id] = whole.step or 0
        return steps

    def knows(self, lineage: str | None) -> bool:
        return lineage in self._lineages.by_id

    def save_directories(self) -> list[Path]:
        """Return where a save may have been under way."""
        pending = [path.parent for lineage in self._read() for path in lineage.pending]
        return pending or watched_directories(self._options)

    def adopt(self, announced: Iterable[Path]) -> None:
        """Note what a command without the guard has saved."""
        with contextlib.suppress(OSError):
            self._read()
            adopt_unguarded_saves(self._lineages, self._run, self._options, announced)

    def note_interruption(self) -> None:
        """Record that the last training left for a signal, however orderly it looked from inside."""
        for lineage in self._read()[-1:]:
            lineage.has_ended = False
            self._lineages.write(lineage)

    def prepare_restart(self, divergence: IncidentEvent | None) -> None:
        """Find each training's resume point. With a `divergence`, that is one from before it."""
        points = {}
        try:
            # One that was adopted from an older record is left alone until this command has claimed it.
            for lineage in (one for one in self._read() if one.traits or one.id == UNGUARDED):
                is_at_fault = divergence is not None and divergence.lineage == lineage.id
                healthy_until = (
                    (divergence.incident.healthy_until or 0) if divergence and is_at_fault else None
                )
                diverged = self._lineages.diverged(lineage, healthy_until)
                if point := prepare_resume(
                    self._lineages, lineage, self._verdicts.first_problem, diverged, say
                ):
                    points[lineage.id] = point
        except _InterruptedError:
            return
        except OSError as error:
            say(f"cannot check the checkpoints: {error}")
        self.resume_points = points

    def _read(self) -> list[Lineage]:
        self._lineages.by_id |= {one.id: one for one in self._lineages.read()}
        return sorted(self._lineages.by_id.values(), key=lambda one: one.number)

    def _check_for_signal(self) -> None:
        if self._stops.received:
            raise _InterruptedError
