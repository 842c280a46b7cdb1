"""Takes over a run directory: locks it, and finds or begins the run of this command."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

from ds_guard.checkpoints.lineage import Lineages
from ds_guard.errors import UsageError
from ds_guard.events.models import EVENTS_FILE
from ds_guard.events.outcome import outcome_of
from ds_guard.liveness.plan import lock_file
from ds_guard.ops.supervisor.adoption import adopt_recorded_saves, note_what_is_there
from ds_guard.ops.supervisor.history import History
from ds_guard.ops.supervisor.messages import say
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.runs import Run, archive, bring_back, earlier_runs, read_run


def open_run(options: Options) -> Run:
    """Return the unfinished run of this command, or else a new one. Another's record is moved, whole."""
    run_dir, new = options.run_dir, Run.of(options.command)
    present, has_events = read_run(run_dir), (run_dir / EVENTS_FILE).exists()
    if has_events and (present.is_continued_by(options.command) if present else _adopt_record(new, options)):
        return present or new
    if present or has_events:
        whose = "another command's run" if present and not present.is_finished else "the last run"
        say(f"the record of {whose} is now in {archive(run_dir, (present or Run.of([])).id)}")
    others = (run for run in earlier_runs(run_dir) if not (present and run.id == present.id))
    if earlier := next((run for run in others if run.is_continued_by(options.command)), None):
        bring_back(run_dir, earlier)
        return earlier
    note_what_is_there(new, options)
    new.store(run_dir)
    with contextlib.suppress(OSError):
        (run_dir / EVENTS_FILE).touch()
    return new


def _adopt_record(run: Run, options: Options) -> bool:
    """Make a record that names no command this run's, unless it is of one that has finished."""
    with contextlib.closing(History(options.run_dir)) as history:
        summary, main = history.summary, history.summary.main
    # A job that leaves early, on a warning of pre-emption, also records an orderly end.
    is_complete = summary.supervisor_stop or (main.total_steps and main.step >= main.total_steps)
    if is_complete and outcome_of(summary).reason == "finished":
        return False
    lineages = Lineages(options.run_dir)
    if not lineages.read():
        adopt_recorded_saves(lineages, history.saves.values())
    note_what_is_there(run, options, began=summary.first_time)
    run.store(options.run_dir)
    return True


@contextlib.contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Hold the directory's lock. Raises UsageError if another supervisor has it."""
    path = lock_file(run_dir)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise UsageError(f"cannot use {run_dir} as the run directory: {error.strerror}") from None
        say(f"cannot write to {run_dir} ({error.strerror}); training goes on")
        yield
        return
    with file:
        for _ in range(10):  # a monitor holds the lock for an instant when it looks
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.05)
                continue
            except OSError:  # some cluster file systems have no locks
                pass
            break
        else:
            raise UsageError(f"another supervisor is using {run_dir}")
        yield
