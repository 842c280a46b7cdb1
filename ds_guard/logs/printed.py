"""Finds the ranks' errors and the launchers' reports in what a command printed."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, field

_MAX_LINE_CHARACTERS = 4000
_MAX_MESSAGE_LINES = 200
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# The label of pdsh or srun, that of torchrun's --tee, and the one that torch gives an uncaught exception.
_LABELS = re.compile(
    r"(?: *(?P<host>(?![\w.]*(?:Error|Exception|Warning|Interrupt|Exit):)[\w.@-]+):(?: |$))?"
    r"(?:\[(?!rank)[a-z_]+\d+\]:)?(?:\[rank(?P<rank>\d{1,7})\]: ?)?"
)
_RANK_LABEL = re.compile(r"\[rank\d{1,7}\]:")
# The original traceback is a data-loader worker's, quoted in its rank's message.
_HEADING = re.compile(r"(?<!Original )Traceback \(most recent call last\):")
# What Python draws around the parts of an exception group.
_GROUP_MARGIN = re.compile(r"^ +(?:\| |\+[-+\d ]+$)")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_FRAME = re.compile(r' +File "(.*)", line (\d+)(?:, in (.*))?')
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*([A-Za-z_]\w*)(?::(?: (.*))?)?")
_NO_TRACEBACK = re.compile(
    r"python[\d.]*: (?P<start>(?:can't open file|No module named|Error while finding module) .*)"
    r"|(?P<click>Error: (?:No such option|Missing (?:option|argument)|Invalid value for|Got unexpected).*)"
    r"|(?P<native>Watchdog caught collective operation timeout.*)|what\(\): +(?P<what>.*)"
)
_USAGE = re.compile(r"usage: ([\w.-]+)")
_USAGE_ERROR = re.compile(r"(?:^|\s)(?P<usage>(?P<program>[\w.-]+): error: .*)")
_TANGLED_EXCEPTION = re.compile(r"([A-Z][A-Za-z]*?(?:Error|Exception))(?=:|$|\s|[A-Z])")
_LAUNCHER_ERRORS = ("ChildFailedError", "SignalException", "ProcessExitedException", "KeyboardInterrupt")
_LAUNCHER_FILES = re.compile(r"accelerate/commands/launch\.py")

_TORCHRUN_FIRST = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,7}) \(pid: (\d{1,9})\)")
_TORCHRUN_RANK = re.compile(r"rank +: (\d{1,7}) \(local_rank")
_TORCHRUN_CODE = re.compile(r"exitcode +: (-?\d{1,3}) \(pid: (\d{1,9})\)")
_BLAMELESS = re.compile(r"Sending process (\d{1,9}) closing signal|Process (\d{1,9}) exits successfully")
_DEEPSPEED = re.compile(r"exits with return code = (-?\d{1,3})")
_SPAWN_EXIT = re.compile(r"process (\d{1,7}) terminated with (?:signal (SIG\w+)|exit code (\d{1,3}))")
_SPAWN_ERROR = re.compile(r"-- Process (\d{1,7}) terminated with the following error")
_SRUN = re.compile(
    r"srun: error: (\S+): tasks? (\d{1,7})\S*: (Killed|Out Of Memory|Segmentation fault|Bus error"
    r"|User defined signal [12]|Exited with exit code (\d{1,3}))"
)
_SRUN_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "User defined signal 1": signal.SIGUSR1,
    "User defined signal 2": signal.SIGUSR2,
}
_OOM_KILL = re.compile(r"Detected \d+ oom[_-]kill event|: Out Of Memory$")


@dataclass
class Raised:
    """One exception. Its name is empty if the error came without a traceback."""

    name: str
    lines: list[str]
    frames: list[tuple[str, str, str]] = field(default_factory=list)
    """File, line and function, outermost first."""
    is_tangled: bool = False
    """Several ranks printed it at once, so only its name is sure."""

    @property
    def text(self) -> str:
        return ": ".join(filter(None, [self.name, "\n".join(self.lines).strip()]))


@dataclass
class Error:
    rank: int | None
    chain: list[Raised]
    """Each was raised while the one before it was handled."""
    is_fatal: bool = False
    """Known to have been uncaught. Any other traceback may only have been logged."""


@dataclass
class Exit:
    """A launcher's report of a process that failed. A negative code is a signal."""

    code: int
    rank: int | None = None
    pid: int | None = None
    place: str = ""
    """What to call it when its rank is unknown."""


@dataclass
class Printed:
    errors: list[Error] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    blameless_pids: set[int] = field(default_factory=set)
    """Those that succeeded, or that the launcher ended itself."""
    has_oom_kill: bool = False


def read_printed(text: str) -> Printed:
    printed = Printed()
    reports = _Reports(printed)
    # Nodes and ranks print at the same time, so each label's lines are read on their own.
    sources: dict[tuple[str, str], _Tracebacks] = {}
    programs: set[str] = set()
    for whole in re.split(r"[\r\n]+", _COLOUR.sub("", text)):
        line = _without_bar(whole)[:_MAX_LINE_CHARACTERS]
        labels = _LABELS.match(line)
        assert labels is not None
        host, rank, rest = labels["host"] or "", labels["rank"] or "", line[labels.end() :]
        reports.add(line, host)
        unlabelled = sources.get(("", ""))
        if host and not rank and (host, "") not in sources and unlabelled and unlabelled.is_open:
            host, rest = "", line  # what looked like a host is the name of an exception
        source = sources.get((host, rank))
        if source is None and (rank or _HEADING.search(rest) or _FRAME.match(rest)):
            source = sources[host, rank] = _Tracebacks(printed.errors, int(rank) if rank else None)
        programs.update(_USAGE.findall(line))
        usage = _USAGE_ERROR.search(line)
        if match := (usage if usage and usage["program"] in programs else _NO_TRACEBACK.search(line)):
            error = Error(
                int(rank) if rank else None, [Raised("", [match[match.lastgroup or 0]])], bool(rank)
            )
            printed.errors.append(error)
        elif source:
            source.add(rest)
    printed.errors = [error for error in printed.errors if not _is_the_launchers(error)]
    printed.exits = [one for one in printed.exits if one.pid not in printed.blameless_pids]
    return printed


def read_traceback(text: str, rank: int | None) -> list[Error]:
    """The same for a traceback that a rank recorded itself."""
    errors: list[Error] = []
    reader = _Tracebacks(errors, rank)
    for line in text.splitlines():
        reader.add(line[:_MAX_LINE_CHARACTERS])
    return [Error(rank, error.chain, is_fatal=True) for error in errors if not _is_the_launchers(error)]


def _without_bar(line: str) -> str:
    """A progress bar does not end its line, so a rank's error can follow it directly."""
    label = _RANK_LABEL.search(line)
    if label is None or (start := _LABELS.match(line)) is None or start["rank"]:
        return line
    return (f"{start['host']}: " if start["host"] and start["host"][0].islower() else "") + line[
        label.start() :
    ]


def _untangle(line: str, frames: list[tuple[str, str, str]]) -> Raised | None:
    """Python writes an exception's name, the colon and the message one by one."""
    if line.startswith("    ") or not (match := _TANGLED_EXCEPTION.search(line)):
        return None
    message = line[match.end() :].replace(match[1], "").strip(": ")
    repeated = re.fullmatch(r"(.{4,}?)(?:(?:: )*\1)+", message)
    return Raised(match[1], [repeated[1] if repeated else message], frames, is_tangled=True)


def _is_the_launchers(error: Error) -> bool:
    last = error.chain[-1]
    is_accelerate = last.name == "CalledProcessError" and any(
        _LAUNCHER_FILES.search(f[0]) for f in last.frames
    )
    return last.name in _LAUNCHER_ERRORS or is_accelerate


class _Tracebacks:
    """Reads one source's lines, and appends each error as soon as its name is known."""

    def __init__(self, errors: list[Error], rank: int | None) -> None:
        self._errors = errors
        self._rank = rank
        self._frames: list[tuple[str, str, str]] | None = None
        self._error: Error | None = None
        self._message: list[str] | None = None
        self._previous = ""
        self._is_chained = self._is_ignored = self._is_tangled = False

    @property
    def is_open(self) -> bool:
        return self._frames is not None

    def add(self, line: str) -> None:
        line = _GROUP_MARGIN.sub("", line)
        if not line.strip():
            return
        frame = _FRAME.match(line)
        if line.startswith(_CHAINED):
            self._is_chained, self._message = True, None
        # A syntax error in the script itself has a frame, but no heading.
        elif _HEADING.search(line) or (frame and not frame[3] and not self.is_open):
            # Until they have labels, ranks that fail together print into each other's lines.
            self._is_tangled |= self.is_open
            self._frames, self._message = self._frames or [], None
            if not self._is_chained:
                self._is_ignored = self._previous.startswith(("Exception ignored", "Exception in thread"))
        if self._frames is not None:
            if frame:
                self._frames.append((frame[1], frame[2], frame[3] or ""))
            elif self._is_tangled and (raised := _untangle(line, self._frames)):
                self._close(raised)
            elif self._frames and not self._is_tangled and (match := _EXCEPTION.fullmatch(line.rstrip())):
                self._close(Raised(match[1], [match[2] or ""], self._frames))
                if ":" not in line:  # it has no message, so the next line is not part of one
                    self._message = None
        elif self._message is not None and len(self._message) < _MAX_MESSAGE_LINES:
            self._continue(line)
        self._previous = line

    def _continue(self, line: str) -> None:
        assert self._message is not None
        # Without a label, nothing tells the rest of a message from whatever is printed next.
        is_awaited = len(self._message) < 2 or self._is_quoting()
        if self._rank is not None or is_awaited:
            self._message.append(line)

    def _is_quoting(self) -> bool:
        """A worker's traceback goes on until the line after its last indented one."""
        return self._previous.startswith((" ", "Original Traceback"))

    def _close(self, raised: Raised) -> None:
        if self._is_chained and self._error:
            self._error.chain.append(raised)
        else:
            spawned = self._error and _SPAWN_ERROR.search(self._error.chain[-1].text)
            rank = int(spawned[1]) if spawned else self._rank
            self._error = Error(rank, [raised], is_fatal=rank is not None)
            if not self._is_ignored:
                self._errors.append(self._error)
        self._frames, self._is_chained = None, False
        self._message = None if raised.is_tangled else raised.lines


class _Reports:
    """Reads what torchrun, DeepSpeed's launcher, `torch.multiprocessing.spawn` and Slurm say."""

    def __init__(self, printed: Printed) -> None:
        self._printed = printed
        self._listed_rank: dict[str, int] = {}

    def add(self, line: str, host: str) -> None:
        printed, exits = self._printed, self._printed.exits
        printed.has_oom_kill |= bool(_OOM_KILL.search(line))
        if match := _BLAMELESS.search(line):
            printed.blameless_pids.add(int(match[1] or match[2]))
        elif match := _TORCHRUN_FIRST.search(line):
            exits.append(Exit(int(match[1]), pid=int(match[3]), place=f"local rank {match[2]}"))
        elif match := _TORCHRUN_RANK.search(line):
            self._listed_rank[host] = int(match[1])
        elif match := _TORCHRUN_CODE.search(line):
            listed = Exit(int(match[1]), self._listed_rank.get(host), int(match[2]), "a rank")
            if same := [one for one in exits if one.pid == listed.pid]:
                same[0].rank = listed.rank
            else:
                exits.append(listed)
        elif match := _DEEPSPEED.search(line):
            # The command in this line is the last one started, whichever rank has failed.
            exits.append(Exit(int(match[1]), place=f"a rank on {host}" if host else "a rank"))
        elif match := _SPAWN_EXIT.search(line):
            code = int(match[3]) if match[3] else -getattr(signal, match[2], signal.SIGKILL)
            exits.append(Exit(code, place=f"local rank {match[1]}"))
        elif match := _SRUN.search(line):
            code = int(match[4]) if match[4] else -_SRUN_SIGNALS.get(match[3], signal.SIGKILL)
            exits.append(Exit(code, place=f"task {match[2]} on {match[1]}"))
