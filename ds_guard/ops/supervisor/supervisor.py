"""Decides after each attempt whether to restart, and how."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.checkpoints.resume import choose
from ds_guard.errors import UsageError
from ds_guard.escaping import printable
from ds_guard.events.models import RestartEvent, StopEvent
from ds_guard.events.redaction import redact_text
from ds_guard.events.variables import RUN_DIR_VARIABLE
from ds_guard.files import replace_file
from ds_guard.liveness.plan import Plan, attempt_dir, lock_file, verdict_dir
from ds_guard.ops.manifest import write_manifest
from ds_guard.ops.report.page import REPORT_FILE, render_report
from ds_guard.ops.supervisor.attempt import Attempt
from ds_guard.ops.supervisor.crashes.blame import is_same_mistake
from ds_guard.ops.supervisor.diagnosis import DIVERGENCE, Diagnosis, diagnose
from ds_guard.ops.supervisor.finish import judge_finish
from ds_guard.ops.supervisor.history import History
from ds_guard.ops.supervisor.leftovers import end_leftovers
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.outcome import Outcome
from ds_guard.ops.supervisor.processes import ProcessTree, StopRequests, identify, write_all
from ds_guard.ops.supervisor.profiles import Linter, Recovery
from ds_guard.ops.supervisor.resume_point import repair, save_directories, set_aside_diverged

MAX_BACKOFF_SECONDS = 300.0


class _InterruptedError(Exception):
    """A signal arrived while checkpoints were being read."""


def supervise(options: Options, lint: Linter) -> int:
    """Returns the exit status."""
    if shutil.which(options.command[0]) is None:
        raise UsageError(f"cannot run {options.command[0]!r}: no such executable")
    stops = StopRequests()
    with stops.listening(), _locked(options.run_dir):
        # First, because they may still be writing events and checkpoints.
        end_leftovers(options, stops, say)
        with contextlib.closing(History(options.run_dir)) as history:
            return Supervisor(options, history, Recovery(list(options.recover), lint), stops).run()


class Supervisor:
    def __init__(self, options: Options, history: History, recovery: Recovery, stops: StopRequests) -> None:
        self._options = options
        self._history = history
        self._recovery = recovery
        self._stops = stops
        self._restarts = 0
        self._fruitless = 0
        """Attempts in a row that reached no new step and no new checkpoint."""
        self._best_step = 0
        self._step = 0
        self._resume_points: set[tuple[Path, int | None]] = set()
        self._resume_from: Checkpoint | None = None
        self._profile_on_trial: str | None = None
        self._diagnosis: Diagnosis | None = None
        self._last_mistake: str | None = None
        self._warning: int | None = None

    def run(self) -> int:
        history = self._history
        if history.last_restart:
            self._recovery.carry_over(history.last_restart.profiles, history.last_restart.overlay)
            self._expire_reset()
        self._find_resume_point(is_guarded=history.config is not None)
        stop, ended = None, history.summary.supervisor_stop
        has_remedy = DIVERGENCE.ordered(self._recovery.untried) and self._options.max_restarts
        if ended and ended.reason == "diverged" and has_remedy and not history.began_diverged:
            self._step = ended.step
            stop = self._restart(Outcome("diverged", ended.message.partition("\n")[0]), [])
        while stop is None and not self._stops.received:
            stop = self._attempt()
        if self._stops.received and not self._warning:
            stop = StopEvent(reason="signal", message=signal.Signals(self._stops.received[0]).name)
        assert stop is not None
        self._finish(stop)
        if stop.reason == "signal":
            return 128 + (self._warning or self._stops.received[0])
        return self._follow_up() if stop.reason == "finished" else 1

    def _attempt(self) -> StopEvent | None:
        """Returns how supervision ends, or None to go on with another attempt."""
        history = self._history
        history.begin_attempt()
        known_checkpoints = len(history.checkpoints) + len(self._resume_points)
        plan = self._plan()
        attempt = Attempt(
            self._options, plan, history, self._stops, say, bool(DIVERGENCE.ordered(self._recovery.untried))
        )
        outcome = attempt.run()
        self._step, self._warning = attempt.step or self._step, outcome.warning
        problem = self._clear_up(attempt, plan, outcome)
        if outcome.ending in ("finished", "signal"):
            if problem:
                say(problem)
            stop = StopEvent(reason=outcome.ending, message=outcome.message)
            return judge_finish(stop, history.summary, plan) if stop.reason == "finished" else stop
        if problem:
            return _gave_up(problem, outcome)
        if outcome.ending == "diverged" and history.began_diverged and (found := history.summary.divergence):
            advice = (
                "it began from another run's wrecked checkpoint, which is left alone; resume from a good one"
            )
            return StopEvent(reason="diverged", message=f"{found.message}\n{advice}")
        notes = self._withdraw_broken_profile(outcome, attempt.step)
        if outcome.ending == "config" and not notes:
            return StopEvent(reason="config", message=f"a restart cannot fix the config: {outcome.message}")
        say(f"attempt {history.attempt} failed ({outcome.ending}): {outcome.message}", outcome.stack or "")
        self._find_resume_point(attempt.is_guarded)
        has_new_checkpoint = len(history.checkpoints) + len(self._resume_points) > known_checkpoints
        self._fruitless = 0 if has_new_checkpoint or attempt.step > self._best_step else self._fruitless + 1
        self._best_step = max(self._best_step, attempt.step)
        # A withdrawn profile may have been the cause, and a quiet command trains without showing a step.
        mistake = None if attempt.step or has_new_checkpoint or notes else outcome.mistake
        if is_same_mistake(mistake, self._last_mistake):
            return _gave_up(
                "the same error came twice before the first step, so no restart can help", outcome
            )
        self._last_mistake = mistake
        return None if self._stops.received else self._restart(outcome, notes)

    def _clear_up(self, attempt: Attempt, plan: Plan, outcome: Outcome) -> str | None:
        """Returns why no other attempt may start."""
        if attempt.survivors:
            return f"processes {attempt.survivors} cannot be killed and may still hold their devices"
        if outcome.ending == "finished":
            shutil.rmtree(plan.heartbeat_dir, ignore_errors=True)
        elif outcome.ending != "signal":  # ranks on other nodes may be saving; the next supervisor looks
            try:
                end_leftovers(self._options, self._stops, say)
            except UsageError as error:
                return str(error)
        return None

    def _plan(self) -> Plan:
        history = self._history
        heartbeat_dir = attempt_dir(self._options.run_dir, history.attempt)
        shutil.rmtree(heartbeat_dir, ignore_errors=True)
        plan = Plan(
            heartbeat_dir=heartbeat_dir,
            stall_timeout=self._options.stall_timeout,
            pulse_seconds=min(max((self._options.stall_timeout or 600) / 20, 0.1), 2.0),
            run_began=history.began if history.is_restart or self._restarts else None,
            supervisor=identify(psutil.Process()),
            slurm_job=os.environ.get("SLURM_JOB_ID"),
        )
        return self._recovery.applied_to(plan)

    def _expire_reset(self) -> None:
        """A checkpoint saved since the reset holds the new state, which must not be reset again."""
        if self._history.saved_since_restart:
            self._recovery.in_force.pop("reset-optimizer", None)

    def _withdraw_broken_profile(self, outcome: Outcome, step: int) -> list[str]:
        name, self._profile_on_trial = self._profile_on_trial, None
        if name is None or step or outcome.ending not in ("crash", "config"):
            return []
        del self._recovery.in_force[name]
        return [f"profile {name} is withdrawn: the run failed before its first step"]

    def _restart(self, outcome: Outcome, notes: list[str]) -> StopEvent | None:
        options, history, recovery = self._options, self._history, self._recovery
        if self._restarts >= options.max_restarts:
            return _gave_up(f"the limit of {options.max_restarts} restarts is reached", outcome)
        self._expire_reset()
        if outcome.ending in ("nonfinite", "diverged"):
            self._diagnosis = (
                DIVERGENCE if outcome.ending == "diverged" else diagnose(history.summary, history.attempt)
            )
        if self._diagnosis and (outcome.ending in ("nonfinite", "diverged") or notes):
            before = set(recovery.in_force)
            notes += recovery.advance(history.config, self._diagnosis)
            self._profile_on_trial = next(iter(set(recovery.in_force) - before), None)
        fruitless_restarts = min(self._fruitless, self._restarts)
        if fruitless_restarts >= options.max_fruitless and not self._profile_on_trial:
            return _gave_up(
                f"{fruitless_restarts} restarts in a row reached no new step or checkpoint", outcome
            )
        self._restarts += 1
        resume_from = str(self._resume_from.path) if self._resume_from else None
        history.write(
            RestartEvent(
                step=self._step,
                cause=outcome.ending if outcome.ending in ("nonfinite", "diverged", "stall") else "crash",
                message=redact_text("\n".join([outcome.message, *notes])),
                exit_code=outcome.exit_code,
                profiles=list(recovery.in_force),
                overlay=recovery.overlay,
                resume_from=resume_from,
                stalled_rank=outcome.stalled_rank,
                stack=outcome.stack and redact_text(outcome.stack),
            )
        )
        with contextlib.suppress(OSError):
            history.catch_up()
        delay = min(
            options.backoff * 2 ** min(fruitless_restarts, 30), max(MAX_BACKOFF_SECONDS, options.backoff)
        )
        source = f", from {resume_from}" if resume_from else ""
        say(f"restart {self._restarts} of {options.max_restarts} in {delay:g} s{source}", *notes)
        self._stops.sleep(delay)
        return None

    def _find_resume_point(self, is_guarded: bool) -> None:
        options, history = self._options, self._history

        def check_for_signal() -> None:
            if self._stops.received:
                raise _InterruptedError

        found = []
        try:
            moved = set_aside_diverged(history.diverged_checkpoints, say) if self._goes_back() else []
            known = history.save_directories | {path.parent for path in moved}
            for directory in save_directories(options, known, history.began):
                choice = choose(directory, verdict_dir(options.run_dir), tick=check_for_signal)
                # With ds_guard inside, Trainer is steered past bad folders and they can stay in place.
                repair(directory, choice, move_folders=not is_guarded, say=say, moved=moved)
                found += [choice.checkpoint] if choice.checkpoint else []
        except _InterruptedError:
            return
        except OSError as error:
            say(f"cannot check the checkpoints: {error}")
        self._resume_points.update((checkpoint.path, checkpoint.step) for checkpoint in found)
        self._resume_from = max(found, key=lambda checkpoint: checkpoint.modified, default=None)

    def _goes_back(self) -> bool:
        """After a mere warning, only if something can be done differently next time."""
        recover, start, stop = (
            self._options.recover,
            self._history.summary.main.start,
            self._history.attempt_stop,
        )
        if start and start.guard.get("on_divergence") in ("raise", "rollback"):
            return True
        return bool(DIVERGENCE.ordered(list(recover)) or (recover and stop and stop.reason == "nonfinite"))

    def _finish(self, stop: StopEvent) -> None:
        stop.source, stop.step, stop.message = "supervisor", self._step, redact_text(stop.message)
        self._history.attempt = max(self._history.attempt, 0)
        self._history.write(stop)
        headline = {"finished": "finished", "diverged": "ended diverged", "gave-up": "gave up"}.get(
            stop.reason, "stopped"
        )
        details = [stop.message] if stop.message else []
        if stop.reason == "gave-up" and self._resume_from:
            details.append(f"newest clean checkpoint: {self._resume_from.path}")
        try:
            # Hashing checkpoints takes longer than a scheduler waits after its signal.
            details += map(str, _write_accounts(self._options.run_dir, hashes=stop.reason != "signal"))
        except Exception as error:  # the exit status is the run's, whatever becomes of these
            details.append(f"cannot write the manifest and the report: {error}")
        say(f"{headline} after {self._restarts} restart{'s' * (self._restarts != 1)}", *details)

    def _follow_up(self) -> int:
        if self._options.on_success is None:
            return 0
        environment = {**os.environ, RUN_DIR_VARIABLE: str(self._options.run_dir)}
        received = self._stops.received
        tree = ProcessTree(["/bin/sh", "-c", self._options.on_success], environment, lambda *_: None)
        try:
            while tree.exit_code is None and not received:
                tree.relay()
            if received:
                tree.pass_on(received[0], self._options.grace, lambda: len(received) > 1)
        finally:
            tree.end(self._options.grace, lambda: len(received) > 1)
        code = -received[0] if received else tree.exit_code or 0
        if code:
            say(f"training finished, but the --on-success command ended with status {code}")
        return 128 - code if code < 0 else code


def say(headline: str, *details: str) -> None:
    first, *rest = [line for text in (headline, *details) for line in text.splitlines()]
    lines = [f"ds_guard: {printable(first)}", *(f"  {printable(line)}" for line in rest)]
    write_all(2, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))


def _gave_up(reason: str, outcome: Outcome) -> StopEvent:
    lines = [outcome.message, reason, outcome.stack]
    return StopEvent(reason="gave-up", message="\n".join(filter(None, lines)))


def _write_accounts(run_dir: Path, hashes: bool) -> list[Path]:
    manifest = write_manifest(run_dir, hashes=hashes)
    replace_file(run_dir / REPORT_FILE, render_report(run_dir))
    return [run_dir / REPORT_FILE, manifest]


@contextlib.contextmanager
def _locked(run_dir: Path) -> Iterator[None]:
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
