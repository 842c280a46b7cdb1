"""Reads Python's tracebacks, faulthandler's dumps, and the errors that end a process without either."""

from __future__ import annotations

import re
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TypeVar

from ds_guard.liveness.stacks import Frame
from ds_guard.logs.errors import Error, Raised
from ds_guard.logs.lines import Heard

WORDS = (
    *("error", "exception", "traceback", 'file "', "warning: ", "usage: "),
    *("can't open file", "no module named", "watchdog caught", "what():"),
)
"""Unless it is awaited, each line that is read here has one of these in its mask."""

_MAX_ERRORS = 512
_MAX_SOURCES = 512
_MAX_DUMPS = 64
_MAX_ERROR_CHARACTERS = 2**16
_MAX_LINE_CHARACTERS = 4000
_MAX_MESSAGE_LINES = 200
_MAX_FOREIGN_LINES = 50
_MAX_LINES_TO_WAIT = 1000
_BYTES_TO_KEEP_A_LINE = 100

# The original traceback is a data-loader worker's, quoted in its rank's message.
_HEADING = re.compile(r"Traceback(?<!Original Traceback) \(most recent call last\):")
# What Python draws around the parts of an exception group.
_GROUP_MARGIN = re.compile(r"^ +(?:\| |\+[-+\d ]+$|\+ (?=Exception Group))(?:Exception Group )?")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
# Python prints a traceback below these lines, or through these functions, and goes on.
_SURVIVED = re.compile(r"Exception ignored|Exception in thread|--- Logging error ---|Error in atexit")
_SURVIVING_FUNCTIONS = ("_bootstrap_inner", "_run_finalizers")
_FRAME = re.compile(r' +File "(.*)", line (\d+)(?:,? in (.*))?')
_EXCEPTION = re.compile(r"(?:(?P<module>[\w<>.]+)\.)?(?P<name>[A-Za-z_]\w*)(?P<colon>:(?: (?P<text>.*))?)?")
_TANGLED_EXCEPTION = re.compile(r"([A-Z][A-Za-z]*?(?:Error|Exception))(?=:|$|\s|[A-Z])")
_WARNING = re.compile(r":\d+: \w*Warning: ")
_NO_TRACEBACK = re.compile(
    r"python[\d.]*: (?P<start>(?:can't open file|No module named|Error while finding module) .*)"
    r"|(?P<click>Error: (?:No such option|Missing (?:option|argument)|Invalid value for|Got unexpected).*)"
    r"|(?P<native>Watchdog caught collective operation timeout.*)|what\(\): +(?P<what>.*)"
)
_USAGE = re.compile(r"usage: ([\w.-]+)")
_SPAWN_ERROR = re.compile(r"-- Process (\d{1,7}) terminated with the following error")
_QUOTES_NINJA = re.compile(r"Error building extension '\w+': \[")
_DUMP_BEGINS = "Fatal Python error: "
_DUMPED_THREAD = re.compile(r"(?:Current t|T)hread 0x|Stack \(most recent call first\)")

T = TypeVar("T")
_Key = tuple[int, str]
"""A stream, and a label on it."""


class Tracebacks:
    """Collects a log's errors. Nodes and ranks print at once, so each label's lines are read on their own."""

    def __init__(self, on_error: Callable[[], None] = lambda: None) -> None:
        self.errors: deque[Error] = deque()
        """In the order in which they were printed."""
        self.dumps: deque[list[Frame]] = deque(maxlen=_MAX_DUMPS)
        """The main thread's stack, innermost first, of each process that faulthandler saw die."""
        self.last_dump: Heard | None = None
        self.awaited: set[_Key] = set()
        """Those whose next line is needed, whatever it says."""
        self._on_error = on_error
        self._sources: OrderedDict[_Key, _Source] = OrderedDict()
        self._usage_error: str | None = None
        self._awaited_at = 0

    def add(self, labels: re.Match[str], heard: Heard) -> bool:
        """Read the line that `labels` matched. Returns whether it is code, or an error or a warning."""
        line = labels.string[:_MAX_LINE_CHARACTERS]
        key, body = (heard.stream, labels[0].strip()), line[labels.end() :]
        is_bare_host = labels["host"] and labels.end() <= labels.end("host") + 2 and key not in self._sources
        if is_bare_host and (heard.stream, "") in self.awaited and not body.startswith((" ", "Traceback")):
            key, body = (heard.stream, ""), line  # what looked like a host is the name of an exception
        if not body.strip():
            return False
        source = self._sources.get(key) or _Source(self, int(labels["rank"]) if labels["rank"] else None)
        if text := self._find_error_without_traceback(line):
            self.keep(Error(source.rank, [Raised("", [text])], source.rank is not None, heard))
            return True
        is_taken = source.add(_GROUP_MARGIN.sub("", body), heard)
        if is_taken:
            self._remember(key, source)
        if source.awaits_a_line:
            self.awaited.add(key)
            self._awaited_at = heard.line
        elif heard.line - self._awaited_at > _MAX_LINES_TO_WAIT and self.awaited:  # those ranks are gone
            self.awaited.clear()
            self._sources.clear()
        else:
            self.awaited.discard(key)
        return is_taken

    def keep(self, error: Error) -> None:
        """Add an error. Of too many with no step between, the first and the last tell most."""
        self.errors.append(error)
        if len(self.errors) > _MAX_ERRORS:
            is_one_failure = self.errors[0].heard.signs_of_steps == error.heard.signs_of_steps
            del self.errors[_MAX_ERRORS // 2 if is_one_failure else 0]
        self._on_error()

    def _remember(self, key: _Key, source: _Source) -> None:
        self._sources[key] = source
        self._sources.move_to_end(key)
        if len(self._sources) > _MAX_SOURCES:
            self.awaited.discard(self._sources.popitem(last=False)[0])

    def _find_error_without_traceback(self, line: str) -> str | None:
        if line.startswith("    "):  # code
            return None
        if usage := _USAGE.search(line):
            self._usage_error = f"{usage[1]}: error: "
        if self._usage_error and self._usage_error in line:
            return line[line.index(self._usage_error) :]
        match = _NO_TRACEBACK.search(line)
        return match[match.lastgroup or 0] if match else None


class _Source:
    """Reads the lines under one label, and keeps each error as soon as its name is known."""

    def __init__(self, owner: Tracebacks, rank: int | None) -> None:
        self.rank = rank
        self._owner = owner
        self._frames: list[Frame] | None = None
        """Those of the traceback that is open."""
        self._dump: list[Frame] | None = None
        self._error: Error | None = None
        self._message: list[str] | None = None
        self._room = _MAX_ERROR_CHARACTERS
        self._foreign_lines = self._announced_survivals = 0
        self._is_chained = self._is_survived = self._is_tangled = self._expects_code = False

    @property
    def awaits_a_line(self) -> bool:
        is_open = self._frames is not None or self._message is not None or self._dump is not None
        return is_open or self._expects_code or self._announced_survivals > 0

    def add(self, line: str, heard: Heard) -> bool:
        if not line:
            return False
        expected_code, self._expects_code = self._expects_code, False
        frame = _FRAME.match(line)
        if self._add_to_dump(line, frame, heard):
            return True
        if line.startswith(_CHAINED):
            self._is_chained, self._message = True, None
        elif _SURVIVED.search(line) and not line.startswith(" "):
            self._announced_survivals, self._message = self._announced_survivals + 1, None
        elif self._is_heading(line):
            self._open()
        elif frame:
            self._add_frame(Frame(frame[1], frame[2], frame[3] or ""), line)
        elif expected_code and line.startswith("  "):
            self._expects_code = self._frames is not None  # a statement can take several lines
        elif self._frames is not None:
            return self._close_at(line, self._frames, heard)
        else:
            return self._add_other(line, heard)
        return True

    def _is_heading(self, line: str) -> bool:
        """Under a rank's label, one that does not begin its line was logged by torch."""
        return bool(_HEADING.search(line) if self.rank is None else _HEADING.match(line))

    def _open(self) -> None:
        # Until they have labels, ranks that fail together print into each other's lines.
        self._is_tangled |= self._frames is not None and self.rank is None
        self._frames = (self._frames or []) if self._is_tangled else []
        self._message, self._foreign_lines = None, 0
        if not self._is_chained:
            self._room, self._is_survived = _MAX_ERROR_CHARACTERS, self._take_announced_survival()

    def _take_announced_survival(self) -> bool:
        is_announced = self._announced_survivals > 0
        self._announced_survivals -= is_announced
        return is_announced

    def _add_frame(self, frame: Frame, line: str) -> None:
        self._expects_code = True
        if self._frames is None and not frame.function:  # a syntax error in the script has no heading
            self._open()
        if self._frames is not None:
            self._append(self._frames, frame, line)
        elif self._message is not None:
            self._continue_message(line)

    def _close_at(self, line: str, frames: list[Frame], heard: Heard) -> bool:
        """End the open traceback if the line names its exception."""
        match = _EXCEPTION.fullmatch(line.rstrip())
        if self._is_tangled and (raised := _untangle(line, frames)):
            self._close(raised, heard)
        elif match and not self._is_tangled and (frames or _looks_like_an_exception(match)):
            raised = Raised(match["name"], [match["text"] or ""], frames, match["module"] or "")
            self._close(raised, heard)
            self._message = raised.lines if match["colon"] and frames else None
        else:
            self._foreign_lines += 1
            if self._foreign_lines > _MAX_FOREIGN_LINES:
                self._frames, self._is_chained, self._is_tangled = None, False, False
            return False
        return True

    def _add_other(self, line: str, heard: Heard) -> bool:
        if _WARNING.search(line):
            self._expects_code, self._message = True, None
            return True
        if self._message is not None:
            self._continue_message(line)
            return False
        match = _EXCEPTION.fullmatch(line.rstrip())
        if not (match and _looks_like_an_exception(match)):
            self._announced_survivals = 0
            return False
        self._is_chained, self._is_survived = False, self._take_announced_survival()
        self._close(Raised(match["name"], [match["text"] or ""], [], match["module"] or ""), heard)
        return True

    def _continue_message(self, line: str) -> None:
        assert self._message is not None
        self._append(self._message, line, line)
        # Without a label, the message is known to go on only while it quotes a worker or ninja.
        is_quoting = line.startswith((" ", "Original Traceback")) or (
            bool(_QUOTES_NINJA.match(self._message[0])) and not line.startswith("ninja: ")
        )
        if (
            (self.rank is None and not is_quoting)
            or len(self._message) >= _MAX_MESSAGE_LINES
            or self._room < 0
        ):
            self._message = None

    def _close(self, raised: Raised, heard: Heard) -> None:
        if self._is_chained and self._error:
            self._append(self._error.chain, raised, raised.lines[0])
            self._error.heard = heard
        else:
            spawned = self._error and _SPAWN_ERROR.search(self._error.chain[-1].text)
            rank = int(spawned[1]) if spawned else self.rank
            self._error = Error(
                rank, [raised], is_fatal=rank is not None and bool(raised.frames), heard=heard
            )
            has_survived = any(frame.function in _SURVIVING_FUNCTIONS for frame in raised.frames[:1])
            if not (self._is_survived or has_survived):
                self._owner.keep(self._error)
        self._frames, self._is_chained = None, False

    def _add_to_dump(self, line: str, frame: re.Match[str] | None, heard: Heard) -> bool:
        """faulthandler lists the main thread last, so each thread replaces the one before."""
        if _DUMP_BEGINS in line and not line.startswith("    "):
            self._dump, self._room = [], _MAX_ERROR_CHARACTERS
            self._owner.dumps.append(self._dump)
            self._owner.last_dump = heard
        elif self._dump is None:
            return False
        elif _DUMPED_THREAD.match(line):
            self._dump.clear()
            self._room = _MAX_ERROR_CHARACTERS
        elif frame:
            self._append(self._dump, Frame(frame[1], frame[2], frame[3] or ""), line)
        elif line.startswith(("Extension modules:", "Traceback")):
            self._dump = None
            return False
        else:
            self._foreign_lines += 1
            self._dump = self._dump if self._foreign_lines % _MAX_FOREIGN_LINES else None
            return False
        return True

    def _append(self, items: list[T], item: T, line: str) -> None:
        """Once an error has used up its room, each new part replaces the last."""
        self._room -= len(line) + _BYTES_TO_KEEP_A_LINE
        if self._room < 0 and items:
            items.pop()
        items.append(item)


def _looks_like_an_exception(match: re.Match[str]) -> bool:
    return bool(match["colon"]) and match["name"].endswith(("Error", "Exception"))


def _untangle(line: str, frames: list[Frame]) -> Raised | None:
    """Find an exception that several ranks printed at once. Python writes name, colon and message apart."""
    if line.startswith("    ") or not (match := _TANGLED_EXCEPTION.search(line)):
        return None
    message = line[match.end() :].replace(match[1], "").strip(": ")
    repeated = re.fullmatch(r"(.{4,}?)(?:(?:: )*\1)+", message)
    return Raised(match[1], [repeated[1] if repeated else message], frames, is_tangled=True)
