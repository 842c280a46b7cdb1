"""One run of the command, watched until it ends or must be ended."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.checkpoints.lineage import Lineages
from ds_guard.events.models import StopEvent
from ds_guard.events.outcome import describe_skips, outcome_of, passes_bad_data
from ds_guard.knowledge.errors.table import Kind
from ds_guard.liveness.plan import Plan
from ds_guard.logs.crashes.blame import crash_of, find_first_failure
from ds_guard.logs.crashes.crash import Crash
from ds_guard.logs.crashes.recognition import Context
from ds_guard.logs.crashes.wording import describe
from ds_guard.logs.exits import Process
from ds_guard.ops.supervisor.crashes.aftermath import Aftermath
from ds_guard.ops.supervisor.crashes.evidence import EvidenceKeeper, error_files, recorded_errors
from ds_guard.ops.supervisor.crashes.hidden import is_wrapped, shows_failure
from ds_guard.ops.supervisor.distant import has_ended_here, read_heartbeats
from ds_guard.ops.supervisor.environment import command_environment, remove_saved_plans
from ds_guard.ops.supervisor.fit_command import fit_hint
from ds_guard.ops.supervisor.history import History
from ds_guard.ops.supervisor.last_stacks import Stack, abort_for_stacks, most_telling
from ds_guard.ops.supervisor.leftovers import ProcessRoll
from ds_guard.ops.supervisor.messages import describe_first_step, say
from ds_guard.ops.supervisor.options import Options
from ds_guard.ops.supervisor.outcome import Outcome
from ds_guard.ops.supervisor.output import CommandOutput
from ds_guard.ops.supervisor.preemption import Preemption
from ds_guard.ops.supervisor.processes import ProcessTree, StopRequests, is_running
from ds_guard.ops.supervisor.ranks import LocalRanks
from ds_guard.ops.supervisor.slurm import cancelled_job, job_state, srun_sessions, warning_to_tasks
from ds_guard.ops.supervisor.stall_clock import StallClock

# A hung launcher would spend the whole grace period waiting for its hung ranks.
_GRACE_AFTER_FAILURE_SECONDS = 10.0
_LOOK_SECONDS = 0.8


class Attempt:
    def __init__(
        self,
        options: Options,
        plan: Plan,
        history: History,
        stops: StopRequests,
        resume_point: Checkpoint | None,
        ends_on_divergence: bool,
        on_stop_signal: Callable[[Attempt], None],
    ) -> None:
        """`resume_point` is where a command without the guard should go on."""
        self._on_stop_signal = on_stop_signal
        self._resume_point = resume_point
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
        self._log = self._output.log
        self._evidence = EvidenceKeeper(plan.heartbeat_dir, self._ranks, self._log)
        self._aftermath = Aftermath(self._log)
        self._members: list[psutil.Process] = []
        self._srun_sessions: set[int] = set()
        self._stacks: list[Stack] | None = None
        """Those of the processes that were aborted after a stall in start-up."""
        self._looked_at = 0.0
        self._step_at_last_look = self._spawned_at_last_look = 0
        self._has_outlived_launcher = False
        self._may_warn_of_hook = not options.no_guard

    @property
    def is_guarded(self) -> bool:
        return self._clock.is_guarded

    @property
    def step(self) -> int:
        return self._clock.step

    @property
    def announced_checkpoints(self) -> list[Path]:
        """Return every checkpoint that the output has announced as being saved, in order."""
        return list(self._output.saved)

    def run(self) -> Outcome:
        remove_saved_plans([Path()])
        with (
            contextlib.closing(self._ranks),
            command_environment(self._options, self._history.attempt, self._plan) as environment,
        ):
            tree = ProcessTree(self._options.command, environment, self._output.hear)
            clean_exit = None
            try:
                outcome = self._watch(tree)
                if outcome is None:
                    self._wait_for_remaining_ranks(tree)
                    if tree.exit_code == 0 and not self._find_hidden_failure(tree):
                        clean_exit = self._judge_clean_exit()
                elif outcome.ending == "stall":
                    self._look_into_stall(outcome, tree)
            finally:
                self._let_go(tree, has_succeeded=clean_exit is not None and clean_exit.ending == "finished")
        self._catch_up(is_last=True)
        if self._stops.received:
            outcome = Outcome("signal", stop=StopEvent(reason="signal"))
        else:
            outcome = clean_exit or self._explain_failure(outcome, tree.exit_code)
        outcome.exit_code = tree.exit_code
        return outcome

    def _let_go(self, tree: ProcessTree, has_succeeded: bool) -> None:
        """End what is left of the command, unless it has succeeded."""
        if has_succeeded and not self._stops.received:
            self._roll.update([])
            tree.leave()
        else:
            self.survivors = tree.end(min(self._options.grace, _GRACE_AFTER_FAILURE_SECONDS), self._is_urgent)
        remove_saved_plans({Path(), *self._ranks.directories})

    def _watch(self, tree: ProcessTree) -> Outcome | None:
        """Watch the command. Returns why it must be ended, or None once it has exited."""
        while tree.exit_code is None:
            # DeepSpeed's launcher will not say which rank has failed, so each is looked at as it starts.
            has_news = self._stops.warnings or self._log.launchers.spawned != self._spawned_at_last_look
            if has_news or time.monotonic() - self._looked_at >= _LOOK_SECONDS:
                self._look(tree)
            tree.relay()
            self._ranks.note_deaths()
            self._aftermath.note_output(self._output.heard_at, self._members)
            if self._stops.received:
                self._on_stop_signal(self)
                tree.pass_on(self._stops.received[0], self._options.grace, self._is_urgent)
                return Outcome("signal")
            if time.monotonic() - self._clock.read_at >= self._plan.pulse_seconds / 2:
                self._catch_up()
                if outcome := self._divergence() or self._clock.stall(tree):
                    return outcome if tree.exit_code is None else None
        return None

    def _look(self, tree: ProcessTree) -> None:
        self._looked_at, self._spawned_at_last_look = time.monotonic(), self._log.launchers.spawned
        self._members = members = tree.members()
        self._ranks.refresh(members)
        self._roll.update(members)
        self._srun_sessions |= srun_sessions(members)
        self._evidence.look_for_oom_kills()
        # A launcher can end a rank in the middle of a build, when another rank fails.
        if self.step == self._step_at_last_look:
            tree.build_locks.look(members)
        self._step_at_last_look = self.step
        while self._stops.warnings:
            self._preemption.add(self._stops.warnings.pop(0), self.step)
        lag = 2 * self._plan.pulse_seconds if self.is_guarded else 0.0
        self._preemption.deliver(members, self._ranks.processes, self.step, lag)

    def _wait_for_remaining_ranks(self, tree: ProcessTree) -> None:
        """Note the ranks that have outlived the command, and let them finish handling a warning."""
        self._ranks.note_deaths()
        self._look(tree)
        self._has_outlived_launcher = any(map(is_running, self._ranks.processes))
        # A scheduler that signals every process kills the launcher, while the ranks are still saving.
        deadline = time.monotonic() + self._options.grace
        while self._preemption.is_being_handled() and time.monotonic() < deadline and not self._is_urgent():
            tree.relay()

    def _find_hidden_failure(self, tree: ProcessTree) -> bool:
        """Whether a rank has failed. Asked before the leftovers are ended, as they may then print errors."""
        tree.drain()
        self._catch_up(is_last=True)
        wrapped, is_cut_short = is_wrapped(self._options.command, tree.leader_name), self._is_cut_short()
        directory = self._plan.heartbeat_dir
        # Python closes the heartbeat as it exits. Ray kills its workers, but only once they have finished.
        has_lost_a_rank = any(
            not beat.is_closed and (is_cut_short or beat.phase == "saving") and has_ended_here(beat)
            for beat in (read_heartbeats(directory) if wrapped else [])
        )
        return (
            has_lost_a_rank
            or (wrapped and self._has_lost_a_trainer())
            or bool(error_files(directory))
            or shows_failure(self._log, self._aftermath, wrapped, is_cut_short)
        )

    def _has_lost_a_trainer(self) -> bool:
        """Whether a trainer was killed, and the command went on to other work."""
        ours = [
            one
            for one in Lineages(self._options.run_dir).read()
            if one.launch.startswith(f"{self._history.attempt}.")
        ]
        # torchrun counts its own restarts after the dot.
        last = max((one.launch for one in ours), key=lambda launch: (len(launch), launch), default=None)
        return any(one.is_in_trainer and one.launch == last for one in ours)

    def _look_into_stall(self, outcome: Outcome, tree: ProcessTree) -> None:
        # Ranks on other nodes can wait for a dead one until the stall timeout.
        if (crash := self._find_crash(None)).is_certain:
            outcome.crash, outcome.message = crash, f"{describe(crash)}\n{outcome.message}"
        elif outcome.stack is None and self._clock.phase == "start-up":
            self._stacks = abort_for_stacks(tree, self._ranks.processes, self._log)

    def _is_urgent(self) -> bool:
        return len(self._stops.received) > 1

    def _catch_up(self, is_last: bool = False) -> None:
        self._output.pause(is_last)
        with contextlib.suppress(OSError):  # training can go on while the run directory cannot be read
            self._clock.tick(self._members, is_last)
        self._aftermath.note_step(self._clock.stepped_after, self._members)
        if not self.is_guarded:
            self._output.record(is_last)
            self._announce_first_step(is_last)
            self._warn_of_lost_hook()

    def _warn_of_lost_hook(self) -> None:
        if self._may_warn_of_hook and self._ranks.has_lost_hook and self._log.progress.loss is not None:
            self._may_warn_of_hook = False
            say(
                "this job runs unguarded: its command replaces PYTHONPATH",
                'extend it, as in PYTHONPATH="$PYTHONPATH:."',
            )

    def _announce_first_step(self, is_last: bool) -> None:
        progress = self._log.progress
        # A bar with no label and no loss beside it may be other work, until nothing else has followed.
        if (
            self._resume_point
            and progress.first_step is not None
            and (progress.counts_training_steps or is_last)
        ):
            say(describe_first_step(progress.first_step, self._resume_point))
            self._resume_point = None

    def _divergence(self) -> Outcome | None:
        found = self._history.summary.divergence
        if found and self._ends_on_divergence and found.attempt == self._history.attempt:
            return Outcome("diverged", found.incident.summary)
        return self._output.divergence(self.is_guarded)

    def _judge_clean_exit(self) -> Outcome:
        """Return the outcome of a status of 0 behind which no rank has crashed."""
        # A diverged run that ran out of steps before we could end it has not succeeded.
        if outcome := self._divergence() or self._departure(has_failed=False):
            return outcome
        # `deepspeed` also exits with 0 when its launcher is killed.
        if self._has_outlived_launcher or self._log.launchers.has_open_launch:
            return self._outcome_of(Crash(Kind.LOST_LAUNCHER, Process("launcher")))
        with contextlib.suppress(OSError):
            self._history.catch_up()  # what was just recorded of the output
        summary = self._history.summary
        stop = outcome_of(summary, StopEvent(reason="finished")).stop
        assert stop is not None
        if stop is self._history.attempt_stop:  # the script caught the guard's error
            return self._explain_failure(None, 0)
        if stop.reason == "finished" and summary.main.steps_not_applied and passes_bad_data(summary):
            stop.message = describe_skips(summary.main)
        return Outcome("finished" if stop.reason == "finished" else "unsuccessful", stop=stop)

    def _explain_failure(self, outcome: Outcome | None, exit_code: int | None) -> Outcome:
        stop = self._history.attempt_stop
        if stop and stop.reason in ("config", "nonfinite", "diverged"):
            return Outcome(
                stop.reason, stop.message.partition("\n")[0] if stop.reason != "config" else stop.message
            )
        if outcome:
            if self._stacks is not None and (stack := most_telling(self._stacks, self._log)):
                outcome.stalled_rank, outcome.stack = stack.rank, str(stack)
            return outcome
        return (
            self._refusal()
            or self._divergence()
            or self._departure(has_failed=True)
            or self._cancellation()
            or self._outcome_of(self._find_crash(exit_code or None))
        )

    def _refusal(self) -> Outcome | None:
        """Return the outcome if the guard or DeepSpeed refused the config, or gave up on NaN or inf."""
        errors = [*recorded_errors(self._plan.heartbeat_dir), *self._aftermath.last_errors()]
        for crash in (crash_of(error, Context()) for error in errors):
            if crash.is_nonfinite or crash.kind is Kind.CONFIG:
                return Outcome("nonfinite" if crash.is_nonfinite else "config", describe(crash), crash=crash)
        return None

    def _is_complete(self) -> bool:
        total = self._history.total_steps if self.is_guarded else None
        return self.step >= total if total else self._log.progress.is_complete

    def _is_cut_short(self) -> bool:
        total, progress = self._history.total_steps if self.is_guarded else None, self._log.progress
        if total:
            return self.step < total
        return progress.total is not None and not (progress.may_be_complete or progress.has_ended)

    def _departure(self, has_failed: bool) -> Outcome | None:
        number = self._preemption.reason_to_leave(self.step, self._is_complete(), has_failed)
        if number is None and (has_failed or not self._is_complete()):
            job = job_state()
            if job and (job.is_being_ended or (has_failed and job.is_timed_out)):
                number = signal.SIGTERM
            elif job and not has_failed:
                number = warning_to_tasks(job)
        if number is None:
            return None
        message = f"the job left after {signal.Signals(number).name}; the same command continues it"
        return Outcome("signal", stop=StopEvent(reason="signal", message=message), warning=number)

    def _cancellation(self) -> Outcome | None:
        job = cancelled_job(self._srun_sessions, lambda: bool(self._stops.received))
        if job is None:
            return None
        stop = StopEvent(reason="signal", message=f"Slurm job {job} was cancelled")
        return Outcome("signal", stop=stop, warning=signal.SIGTERM)

    def _find_crash(self, exit_code: int | None) -> Crash:
        return find_first_failure(self._evidence.gather(exit_code, self._aftermath.stepped_at))

    def _outcome_of(self, crash: Crash) -> Outcome:
        start = self._history.summary.main.start
        hint = fit_hint(crash, self._options.command, start.world_size if start else None)
        return Outcome("crash", describe(crash), crash=crash, hint=hint)
