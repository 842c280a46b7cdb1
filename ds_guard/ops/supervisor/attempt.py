"""One run of the command, watched until it ends or must be ended."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from ds_guard.liveness.plan import Plan
from ds_guard.logs.deepspeed_runner import RunnerLog
from ds_guard.ops.supervisor.crashes.blame import explain
from ds_guard.ops.supervisor.crashes.evidence import EvidenceKeeper
from ds_guard.ops.supervisor.environment import command_environment, remove_saved_plans
from ds_guard.ops.supervisor.fit_command import with_fit_command
from ds_guard.ops.supervisor.history import History
from ds_guard.ops.supervisor.leftovers import ProcessRoll
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.outcome import Outcome
from ds_guard.ops.supervisor.output import CommandOutput
from ds_guard.ops.supervisor.preemption import Preemption
from ds_guard.ops.supervisor.processes import ProcessTree, StopRequests, is_running
from ds_guard.ops.supervisor.ranks import LocalRanks
from ds_guard.ops.supervisor.stall_clock import StallClock

# A hung launcher would spend the whole grace period waiting for its hung ranks.
_GRACE_AFTER_FAILURE_SECONDS = 10.0
_LOOK_SECONDS = 0.8
_LOST_LAUNCHER = (
    "the launcher ended before its ranks did\n"
    "see what killed it; a script that starts it in the background must wait for it"
)


class Attempt:
    def __init__(
        self,
        options: Options,
        plan: Plan,
        history: History,
        stops: StopRequests,
        say: Callable[[str], None],
        ends_on_divergence: bool,
    ) -> None:
        self._ends_on_divergence = ends_on_divergence
        self.survivors: list[int] = []
        self._options = options
        self._plan = plan
        self._history = history
        self._stops = stops
        self._output = CommandOutput(options, history)
        self._clock = StallClock(options, plan, history, self._output)
        self._ranks = LocalRanks()
        self._roll = ProcessRoll(options.run_dir)
        self._preemption = Preemption(plan, options.grace, say)
        self._evidence = EvidenceKeeper(plan.heartbeat_dir, self._ranks)
        self._runner = RunnerLog()
        self._looked_at = 0.0
        self._has_outlived_launcher = self._has_tee = False

    @property
    def is_guarded(self) -> bool:
        return self._clock.is_guarded

    @property
    def step(self) -> int:
        return self._clock.step

    def run(self) -> Outcome:
        remove_saved_plans([Path()])
        with (
            contextlib.closing(self._ranks),
            command_environment(self._options, self._history.attempt, self._plan) as environment,
        ):
            tree = ProcessTree(self._options.command, environment, self._hear)
            try:
                outcome = self._watch(tree)
                if outcome is None:
                    self._see_off(tree)
            finally:
                grace = min(self._options.grace, _GRACE_AFTER_FAILURE_SECONDS)
                self.survivors = tree.end(grace, self._is_urgent)
                remove_saved_plans({Path(), *self._ranks.directories})
        self._output.end()
        self._catch_up(is_last=True)
        outcome = self._explain(outcome, tree.exit_code)
        outcome.exit_code = tree.exit_code
        return outcome

    def _hear(self, stream: int, data: bytes) -> None:
        self._output.hear(stream, data)
        self._evidence.hear(stream, data)
        if stream == 1:
            self._runner.hear(data)
            if b" spawned with command" in data:  # DeepSpeed's launcher will not say which rank has failed
                self._looked_at = 0.0

    def _watch(self, tree: ProcessTree) -> Outcome | None:
        """Returns why the command must be ended, or None once it has exited."""
        while tree.exit_code is None:
            if self._stops.warnings or time.monotonic() - self._looked_at >= _LOOK_SECONDS:
                self._look(tree)
            tree.relay()
            self._ranks.note_deaths()
            if self._stops.received:
                tree.pass_on(self._stops.received[0], self._options.grace, self._is_urgent)
                return Outcome("signal")
            if time.monotonic() - self._clock.read_at >= self._plan.pulse_seconds / 2:
                self._catch_up()
                if outcome := self._divergence() or self._clock.stall(tree):
                    return outcome if tree.exit_code is None else None
        return None

    def _look(self, tree: ProcessTree) -> None:
        self._looked_at = time.monotonic()
        members = tree.members()
        self._ranks.refresh(members)
        self._roll.update(members)
        with contextlib.suppress(psutil.Error):
            self._has_tee = self._has_tee or any(process.name() == "tee" for process in members)
        self._evidence.look(self.step)
        while self._stops.warnings:
            self._preemption.add(self._stops.warnings.pop(0), self.step)
        lag = 2 * self._plan.pulse_seconds if self.is_guarded else 0.0
        self._preemption.deliver(members, self._ranks.processes, self.step, lag)

    def _see_off(self, tree: ProcessTree) -> None:
        """The command has exited, but its ranks may not have."""
        self._ranks.note_deaths()
        self._look(tree)
        self._has_outlived_launcher = any(map(is_running, self._ranks.processes))
        # A scheduler that signals every process kills the launcher, while the ranks are still saving.
        deadline = time.monotonic() + self._options.grace
        while self._preemption.is_being_handled() and time.monotonic() < deadline and not self._is_urgent():
            tree.relay()

    def _is_urgent(self) -> bool:
        return len(self._stops.received) > 1

    def _catch_up(self, is_last: bool = False) -> None:
        with contextlib.suppress(OSError):  # training can go on while the run directory cannot be read
            self._clock.tick(is_last)
        if not self.is_guarded:
            self._output.record(is_last)

    def _divergence(self) -> Outcome | None:
        found = self._history.summary.divergence
        if found and self._ends_on_divergence and found.attempt == self._history.attempt:
            return Outcome("diverged", found.incident.summary)
        return self._output.divergence(self.is_guarded)

    def _explain(self, outcome: Outcome | None, exit_code: int | None) -> Outcome:
        if self._stops.received:
            return Outcome("signal")
        if outcome is None and exit_code == 0 and not self._has_pipe_hidden_a_failure():
            # A diverged run that ran out of steps before we could end it has not succeeded.
            return self._divergence() or self._departure(has_failed=False) or self._unless_cut_short()
        stop = self._history.attempt_stop
        if stop and stop.reason in ("config", "nonfinite", "diverged"):
            return Outcome(
                stop.reason, stop.message.partition("\n")[0] if stop.reason != "config" else stop.message
            )
        if outcome:
            # Ranks on other nodes can wait for a dead one until the stall timeout.
            if outcome.ending == "stall" and (crash := explain(self._evidence.gather(None))).is_certain:
                outcome.message = f"{crash.message}\n{outcome.message}"
            return outcome
        log = self._output.log
        if log.failure in ("config", "nonfinite"):
            return Outcome(log.failure, log.failure_message)
        return self._divergence() or self._departure(has_failed=True) or self._crash(exit_code or None)

    def _is_complete(self) -> bool:
        total = self._history.total_steps if self.is_guarded else None
        return self.step >= total if total else self._output.log.is_complete

    def _has_pipe_hidden_a_failure(self) -> bool:
        """Without `pipefail`, `train | tee log` exits with tee's status."""
        log = self._output.log
        if not self._has_tee or not (log.launcher_exit or log.failure) or self._is_complete():
            return False
        # A traceback without a rank may only have been logged, unless the steps broke off with it.
        has_broken_off = log.status(self._options.max_nonfinite).total_steps and not log.may_be_complete
        return bool(has_broken_off) or explain(self._evidence.gather(None)).is_certain

    def _departure(self, has_failed: bool) -> Outcome | None:
        number = self._preemption.reason_to_leave(self.step, self._is_complete(), has_failed)
        if number is None:
            return None
        message = f"the job left after {signal.Signals(number).name}; the same command continues it"
        return Outcome("signal", message, warning=number)

    def _unless_cut_short(self) -> Outcome:
        """The command has exited with 0, as `deepspeed` also does after some failures."""
        if self._has_outlived_launcher or self._runner.has_open_launch:
            return Outcome("crash", _LOST_LAUNCHER)
        if self._runner.hides_exit_codes and explain(self._evidence.gather(None)).is_certain:
            return self._crash(None)
        return Outcome("finished")

    def _crash(self, exit_code: int | None) -> Outcome:
        crash = explain(self._evidence.gather(exit_code))
        message = with_fit_command(crash.message, self._options.command, self._history.summary)
        return Outcome("crash", message, mistake=crash.mistake)
