"""One run of the command, watched until it ends or must be ended."""

from __future__ import annotations

import os
import signal
import time

from ds_guard.events.models import ATTEMPT_VARIABLE, RUN_DIR_VARIABLE
from ds_guard.events.supervision import PLAN_VARIABLE, Plan
from ds_guard.ops.supervisor.history import History
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.outcome import Outcome
from ds_guard.ops.supervisor.output import CommandOutput
from ds_guard.ops.supervisor.processes import ProcessTree, StopRequests
from ds_guard.ops.supervisor.stall_clock import StallClock

# A hung launcher would spend the whole grace period waiting for its hung ranks.
_GRACE_AFTER_FAILURE_SECONDS = 10.0


class Attempt:
    def __init__(self, options: Options, plan: Plan, history: History, stops: StopRequests) -> None:
        self.survivors: list[int] = []
        self._options = options
        self._plan = plan
        self._history = history
        self._stops = stops
        self._output = CommandOutput(options, history)
        self._clock = StallClock(options, plan, history, self._output)

    @property
    def is_guarded(self) -> bool:
        return self._clock.is_guarded

    @property
    def step(self) -> int:
        return self._clock.step

    def run(self) -> Outcome:
        environment = {
            "PYTHONUNBUFFERED": "1",  # or a pipe would hold steps back until they looked like a stall
            **os.environ,
            RUN_DIR_VARIABLE: str(self._options.run_dir),
            ATTEMPT_VARIABLE: str(self._history.attempt),
            PLAN_VARIABLE: self._plan.model_dump_json(),
        }
        tree = ProcessTree(self._options.command, environment, self._output.hear)
        try:
            outcome = self._watch(tree)
        finally:
            grace = min(self._options.grace, _GRACE_AFTER_FAILURE_SECONDS)
            self.survivors = tree.end(grace, self._is_urgent)
        self._output.end()
        self._catch_up(is_last=True)
        outcome = self._explain(outcome, tree.exit_code)
        outcome.exit_code = tree.exit_code
        return outcome

    def _watch(self, tree: ProcessTree) -> Outcome | None:
        """Returns why the command must be ended, or None once it has exited."""
        while tree.exit_code is None:
            tree.relay()
            if self._stops.received:
                tree.pass_on(self._stops.received[0], self._options.grace, self._is_urgent)
                return Outcome("signal")
            if time.monotonic() - self._clock.read_at >= self._plan.pulse_seconds / 2:
                self._catch_up()
                if outcome := self._divergence() or self._clock.stall(tree):
                    return outcome if tree.exit_code is None else None
        return None

    def _is_urgent(self) -> bool:
        return len(self._stops.received) > 1

    def _catch_up(self, is_last: bool = False) -> None:
        self._clock.tick(is_last)
        if not self.is_guarded:
            self._output.record(is_last)

    def _divergence(self) -> Outcome | None:
        return self._output.divergence(self.is_guarded)

    def _explain(self, outcome: Outcome | None, exit_code: int | None) -> Outcome:
        if self._stops.received:
            return Outcome("signal")
        if outcome is None and exit_code == 0:
            # A diverged run that ran out of steps before we could end it has not succeeded.
            return self._divergence() or Outcome("finished")
        stop = self._history.attempt_stop
        if stop and stop.reason in ("config", "nonfinite"):
            return Outcome(
                stop.reason, stop.message.partition("\n")[0] if stop.reason != "config" else stop.message
            )
        if outcome:
            return outcome
        log = self._output.log
        if log.failure in ("config", "nonfinite"):
            return Outcome(log.failure, log.failure_message)
        detail = log.killed_rank or (log.failure_message if log.failure else "")
        return self._divergence() or Outcome("crash", _describe_exit(exit_code) + (detail and f" ({detail})"))


def _describe_exit(code: int | None) -> str:
    if code is not None and code < 0:
        return f"the command was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"the command exited with status {code}"
