"""Picks, from all that is known of a crash, the failure from which the others followed."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, field
from typing import NamedTuple

from ds_guard.logs.printed import Error, Exit, Printed
from ds_guard.ops.supervisor.crashes import causes
from ds_guard.ops.supervisor.processes import WARNINGS
from ds_guard.ops.supervisor.ranks import Death

# A launcher ends the other ranks with SIGTERM, and an abort follows an error that was printed.
_SECONDARY_SIGNALS = (signal.SIGTERM, signal.SIGABRT)
_SILENT_ADVICE = "read the last lines that it printed"
_LEFT_ADVICE = "the launcher may have ended it while it was cleaning up; log its exception before any cleanup"
_EARLY_ADVICE = "give every rank the same number of batches, and let none leave the loop alone"
_SENT_ADVICE = "look in the scheduler's and the system's logs for what sent the signal"
_NATIVE_ADVICE = "native code failed; set PYTHONFAULTHANDLER=1 to see under which Python line"
_SIGNAL_ADVICE: dict[int, str] = {
    **dict.fromkeys((signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL), _NATIVE_ADVICE),
    **dict.fromkeys(WARNINGS, "have the scheduler warn only the supervisor, as Slurm's --signal=B:USR1 does"),
    signal.SIGBUS: "check that /dev/shm is not full, and that no memory-mapped file was cut short",
}


@dataclass
class Evidence:
    printed: Printed
    exit_code: int | None = None
    """The command's own; None if the supervisor ended it."""
    ranks: set[int] = field(default_factory=set)
    deaths: list[Death] = field(default_factory=list)
    """In order, for the ranks on this node."""
    has_launcher: bool = False


class Crash(NamedTuple):
    message: str
    mistake: str | None = None
    is_certain: bool = False
    """A rank is known to have failed by itself, even if the command went on."""


def explain(evidence: Evidence) -> Crash:
    return _Blame(evidence).crash()


def is_same_mistake(one: str | None, other: str | None) -> bool:
    """Either may be known only by its exception's name."""
    return bool(one and other and (one.startswith(other) or other.startswith(one)))


def _signal_of(code: int) -> int | None:
    """Shells report signal N as 128 + N, and DeepSpeed's launcher as 256 - N."""
    if code == 255:  # ssh's own failure, or exit(-1)
        return None
    return next((number for number in (-code, code - 128, 256 - code) if 0 < number < 32), None)


class _Blame:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._errors = [(error, *causes.recognise(error)) for error in evidence.printed.errors]
        self._spoke = {error.rank for error in evidence.printed.errors if error.is_fatal}
        self._deaths = [one for one in evidence.deaths if one.pid not in evidence.printed.blameless_pids]
        seen = [
            Exit(first.code, first.rank, first.pid)
            for first in self._deaths[:1]
            if first.code and _signal_of(first.code) not in _SECONDARY_SIGNALS
        ]
        self._exits = [
            one for one in (*seen, *evidence.printed.exits) if one.rank is None or one.rank not in self._spoke
        ]

    def crash(self) -> Crash:
        evidence = self._evidence
        own = [error for error, cause, _ in self._errors if cause not in (causes.ECHO, causes.TIMEOUT)]
        kills = [one for one in self._exits if _signal_of(one.code) not in (None, *_SECONDARY_SIGNALS)]
        if evidence.exit_code and self._is_launcher_killed(evidence.exit_code):
            return Crash(self._ending("the launcher", evidence.exit_code))
        fatal = [error for error in own if error.is_fatal]
        # Whatever a rank raises after a peer was killed follows from that.
        if kills and (not fatal or self._has_died_first(kills[0])):
            return self._of_exit(kills[0])
        if fatal:
            return self._of_error(fatal[0])._replace(is_certain=True)
        if (
            evidence.exit_code is not None
            and evidence.exit_code < 0
            and evidence.exit_code != -signal.SIGABRT
        ):
            return Crash(self._ending(self._command(), evidence.exit_code))
        if timeouts := [error for error, cause, _ in self._errors if cause is causes.TIMEOUT]:
            return self._of_error(timeouts[0])
        code = self._exits[0].code if self._exits else evidence.exit_code or 0
        # A traceback without a rank's label may only have been logged, so the exit status has to fit it.
        if own and not self._spoke and _signal_of(code) in (None, signal.SIGABRT):
            return self._of_error(own[-1])
        if self._spoke or self._exits:
            return self._of_silent_rank()
        if self._errors and _signal_of(code) is None:
            return self._of_error(self._errors[-1][0])
        if self._deaths and len(evidence.ranks) > 1 and not _signal_of(code):
            return self._of_silent_rank()
        return Crash(self._ending(self._command(), code))

    def _is_launcher_killed(self, code: int) -> bool:
        """A script around the launcher passes 128 + N on, as DeepSpeed's launcher can for a rank."""
        is_unreported = code == 128 + signal.SIGKILL and not self._evidence.printed.exits
        return self._evidence.has_launcher and (code < 0 or is_unreported)

    def _has_died_first(self, one: Exit) -> bool:
        return any(
            (first.pid is None or one.pid in (None, first.pid)) and first.rank not in self._spoke
            for first in self._deaths[:1]
        )

    def _of_error(self, error: Error) -> Crash:
        cause, raised = causes.recognise(error)
        who = self._first_to_end() if error.rank is None else f"rank {error.rank}"
        silent = self._only_silent_rank() if cause is causes.TIMEOUT else None
        message = causes.describe(who, cause, raised, "" if silent is None else f"rank {silent}")
        if cause is not causes.MISTAKE:
            return Crash(message)
        # Ranks, pids and addresses differ from one attempt to the next.
        wording = raised.name if raised.is_tangled else re.sub(r"0x[0-9a-f]+|\d+", "", causes.quote(raised))
        return Crash(message, wording)

    def _of_exit(self, one: Exit) -> Crash:
        known = [one.rank, *(death.rank for death in self._deaths if death.pid == one.pid)]
        if one.pid is None and self._deaths and self._deaths[0].rank not in self._spoke:
            # The first to end on this node is the first of all only if there is no other node.
            known.append(self._deaths[0].rank if " on " not in one.place else None)
        rank = next((rank for rank in (*known, self._only_silent_rank()) if rank is not None), None)
        return Crash(self._ending(one.place if rank is None else f"rank {rank}", one.code), is_certain=True)

    def _of_silent_rank(self) -> Crash:
        """No rank had an error of its own, so one left without a word, or the network failed."""
        for one in self._exits:
            is_an_echo = one.rank is None and one.code == 1 and self._spoke  # Python's status after one
            if not is_an_echo:
                return self._of_exit(one)
        for first in self._evidence.deaths[:1]:
            if first.code == 0 and self._spoke:
                return Crash(
                    f"rank {first.rank} exited with status 0 while others waited for it\n{_EARLY_ADVICE}"
                )
        if self._deaths and self._deaths[0].rank not in self._spoke:
            who = f"rank {self._deaths[0].rank}"
            if self._evidence.printed.has_oom_kill:
                return Crash(self._ending(who, -signal.SIGKILL))
            return Crash(f"{who} ended first, and no error of its own is known\n{_SILENT_ADVICE}")
        if (silent := self._only_silent_rank()) is not None:
            return Crash(
                f"rank {silent} printed no error, but its peers lost their connection\n{_LEFT_ADVICE}"
            )
        if self._errors:
            return self._of_error(self._errors[0][0])
        return Crash(self._ending(self._command(), self._evidence.exit_code or 0))

    def _first_to_end(self) -> str:
        """Whose error it is, when it was printed before the ranks had labels."""
        ranks = [one.rank for one in self._exits[:1]] + [death.rank for death in self._deaths[:1]]
        if (rank := next((rank for rank in ranks if rank is not None), None)) is not None:
            return f"rank {rank}"
        return self._exits[0].place if self._exits else self._command()

    def _only_silent_rank(self) -> int | None:
        silent = self._evidence.ranks - self._spoke
        return silent.pop() if len(silent) == 1 and self._spoke else None

    def _command(self) -> str:
        """It is the rank itself where one rank runs with no launcher."""
        if self._evidence.has_launcher:
            return "the launcher"
        return f"rank {min(ranks)}" if len(ranks := self._evidence.ranks) == 1 else "the command"

    def _ending(self, who: str, code: int) -> str:
        number = _signal_of(code)
        if number is None:
            logged = [raised for _, cause, raised in self._errors if cause is not causes.ECHO]
            after = f", after this was logged: {causes.quote(logged[-1])}" if logged and code else ""
            return f"{who} exited with status {code}{after}\n{_SILENT_ADVICE}"
        killed = f"signal {number} ({signal.Signals(number).name})"
        if number != signal.SIGKILL:
            return f"{who} was killed by {killed}\n{_SIGNAL_ADVICE.get(number, _SENT_ADVICE)}"
        if self._evidence.printed.has_oom_kill:
            return f"{who} was killed by {killed} because host memory ran out\n{causes.HOST_MEMORY_ADVICE}"
        return (
            f"{who} was killed by {killed}, perhaps for host memory\n"
            f"look in dmesg and the scheduler's log; if memory ran out, {causes.HOST_MEMORY_ADVICE}"
        )
