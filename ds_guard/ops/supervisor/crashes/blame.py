"""Picks, from all that is known of a crash, the failure from which the others followed."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field, replace

from ds_guard.logs.errors import Error
from ds_guard.logs.exits import Exit, Process
from ds_guard.ops.supervisor.crashes.causes import Cause, follows_anothers_build, recognise
from ds_guard.ops.supervisor.crashes.crash import Crash, signal_of
from ds_guard.ops.supervisor.ranks import Death

# A launcher ends the other ranks with SIGTERM, and an abort follows an error that was printed.
_SECONDARY_SIGNALS = (signal.SIGTERM, signal.SIGABRT)


@dataclass
class Evidence:
    errors: list[Error]
    exits: list[Exit]
    exit_code: int | None = None
    """The command's own. None if the supervisor ended it, or if its status hides the failure."""
    ranks: set[int] = field(default_factory=set)
    deaths: list[Death] = field(default_factory=list)
    """In order, for the ranks on this node."""
    blameless_pids: set[int] = field(default_factory=set)
    has_launcher: bool = False
    has_oom_kill: bool = False


def explain(evidence: Evidence) -> Crash:
    return _Blame(evidence).crash()


def _is_a_ranks_own(error: Error) -> bool:
    is_passed_on_interrupt = error.chain[-1].name == "KeyboardInterrupt" and not error.is_fatal
    return not (error.is_launchers or is_passed_on_interrupt)


class _Blame:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._logged = [(error, *recognise(error)) for error in evidence.errors if _is_a_ranks_own(error)]
        self._errors = [(error, cause) for error, cause, _ in self._logged if not error.is_bare]
        self._spoke = {error.rank for error, _ in self._errors if error.is_fatal}
        # The rank that builds an op says why the build failed, and the others only that it did.
        direct = [
            (error, cause) for error, cause in self._errors if not follows_anothers_build(error.chain[-1])
        ]
        if any(cause is Cause.BUILD_FAILED for _, cause in direct):
            self._errors = direct
        self._deaths = [one for one in evidence.deaths if one.pid not in evidence.blameless_pids]
        seen = [
            (Process(rank=first.rank, pid=first.pid), first.code)
            for first in self._deaths[:1]
            if first.code and signal_of(first.code) not in _SECONDARY_SIGNALS
        ]
        reported = [(one.process, one.code) for one in evidence.exits if one.code is not None]
        self._exits = [
            (process, code)
            for process, code in (*seen, *reported)
            if process.pid not in evidence.blameless_pids
            and (process.rank is None or process.rank not in self._spoke)
        ]

    def crash(self) -> Crash:
        exit_code = self._evidence.exit_code
        own = [
            error for error, cause in self._errors if cause not in (Cause.LOST_PEER, Cause.COLLECTIVE_TIMEOUT)
        ]
        kills = [one for one in self._exits if signal_of(one[1]) not in (None, *_SECONDARY_SIGNALS)]
        if exit_code and self._is_launcher_killed(exit_code):
            return self._of_status(Process("launcher"), exit_code)
        fatal = [error for error in own if error.is_fatal]
        # Whatever a rank raises after a peer was killed follows from that.
        if kills and (not fatal or self._has_died_first(kills[0][0])):
            return self._of_exit(*kills[0])
        if fatal:
            return replace(self._of_error(fatal[0]), is_certain=True)
        if exit_code is not None and exit_code < 0 and exit_code != -signal.SIGABRT:
            return self._of_status(self._command(), exit_code)
        if timeouts := [error for error, cause in self._errors if cause is Cause.COLLECTIVE_TIMEOUT]:
            return self._of_error(timeouts[0])
        number = signal_of(self._exits[0][1] if self._exits else exit_code or 0)
        # A traceback without a rank's label may only have been logged, so the exit status has to fit it.
        if own and not self._spoke and number in (None, signal.SIGABRT):
            return self._of_error(own[-1])
        if self._spoke or self._exits:
            return self._of_silent_rank()
        if self._errors and number is None:
            return self._of_error(self._errors[-1][0])
        if self._deaths and len(self._evidence.ranks) > 1 and number is None:
            return self._of_silent_rank()
        return self._of_status(self._command(), exit_code)

    def _is_launcher_killed(self, code: int) -> bool:
        """Whether the status is the launcher's death. DeepSpeed's launcher passes a rank's 128 + N on too."""
        is_unreported = code == 128 + signal.SIGKILL and not self._evidence.exits
        return self._evidence.has_launcher and (code < 0 or is_unreported)

    def _has_died_first(self, process: Process) -> bool:
        return any(
            (first.pid is None or process.pid in (None, first.pid)) and first.rank not in self._spoke
            for first in self._deaths[:1]
        )

    def _of_error(self, error: Error) -> Crash:
        cause, raised = recognise(error)
        process = self._first_to_end() if error.rank is None else Process(rank=error.rank)
        awaited = self._only_silent_rank() if cause is Cause.COLLECTIVE_TIMEOUT else None
        return Crash(cause, process, raised, awaited_rank=awaited)

    def _of_exit(self, process: Process, code: int) -> Crash:
        known = [process.rank, *(death.rank for death in self._deaths if death.pid == process.pid)]
        # The first to end on this node is the first of all only if there is no other node.
        if process.pid is None and process.host is None:
            known += [first.rank for first in self._deaths[:1] if first.rank not in self._spoke]
        rank = next((rank for rank in (*known, self._only_silent_rank()) if rank is not None), None)
        return replace(self._of_status(process._replace(rank=rank), code), is_certain=True)

    def _of_silent_rank(self) -> Crash:
        """Explain a crash with no rank's own error: one left silently, or the network failed."""
        for process, code in self._exits:
            is_an_echo = process.rank is None and code == 1 and self._spoke  # Python's status after one
            if not is_an_echo:
                return self._of_exit(process, code)
        for first in self._evidence.deaths[:1]:
            if first.code == 0 and self._spoke:
                return Crash(Cause.LEFT_EARLY, Process(rank=first.rank), exit_code=0)
        if self._deaths and self._deaths[0].rank not in self._spoke:
            process = Process(rank=self._deaths[0].rank)
            if self._evidence.has_oom_kill:
                return self._of_status(process, -signal.SIGKILL)
            return Crash(Cause.ENDED_FIRST, process)
        if (silent := self._only_silent_rank()) is not None:
            return Crash(Cause.FELL_SILENT, Process(rank=silent))
        if self._errors:
            return self._of_error(self._errors[0][0])
        return self._of_status(self._command(), self._evidence.exit_code)

    def _of_status(self, process: Process, code: int | None) -> Crash:
        number = None if code is None else signal_of(code)
        if number is None:
            logged = [raised for _, cause, raised in self._logged if cause is not Cause.LOST_PEER]
            return Crash(Cause.EXITED, process, exit_code=code, logged=logged[-1] if logged else None)
        is_for_memory = number is signal.SIGKILL and self._evidence.has_oom_kill
        return Crash(Cause.KILLED_FOR_MEMORY if is_for_memory else Cause.KILLED, process, exit_code=code)

    def _first_to_end(self) -> Process:
        """Return whose error it is, for one that was printed before the ranks had labels."""
        reported = [process for process, _ in self._exits[:1]]
        seen = [Process(rank=death.rank) for death in self._deaths[:1]]
        named = [process for process in (*reported, *seen) if process.rank is not None]
        return next(iter([*named, *reported]), self._command())

    def _only_silent_rank(self) -> int | None:
        silent = self._evidence.ranks - self._spoke
        return silent.pop() if len(silent) == 1 and self._spoke else None

    def _command(self) -> Process:
        """Return what the command is: the rank itself where one rank runs with no launcher."""
        if self._evidence.has_launcher:
            return Process("launcher")
        return Process(rank=min(ranks)) if len(ranks := self._evidence.ranks) == 1 else Process("command")
