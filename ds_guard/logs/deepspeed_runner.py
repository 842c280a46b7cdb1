"""The `deepspeed` command exits with 0 after some failures, which only its log then shows."""

from __future__ import annotations

import re

# The runner's line can hold every variable that it exports.
_MAX_LINE_BYTES = 2**18
_BEGINS = re.compile(
    rb":main\] cmd = .*?(?:(?P<launch> -m deepspeed\.launcher\.launch )|/launcher_helper\.py )"
)
_ENDS = re.compile(rb"Process \d+ exits successfully|exits with return code")


class RunnerLog:
    """Follows the lines of DeepSpeed's runner and of the launchers that it starts, all on stdout."""

    def __init__(self) -> None:
        self.has_open_launch = False
        """The runner also exits with 0 when a signal kills its child: a node's launcher, or pdsh."""
        self.hides_exit_codes = False
        """The helper that it puts around MPICH's ranks exits with 0 whatever they do."""
        self._unfinished = b""

    def hear(self, data: bytes) -> None:
        text, _, rest = (self._unfinished + data).rpartition(b"\n")
        self._unfinished = rest.rpartition(b"\r")[2][-_MAX_LINE_BYTES:]
        if b"cmd = " not in text and b" exits " not in text:
            return
        for line in text.splitlines():
            if begun := _BEGINS.search(line):
                self.has_open_launch, self.hides_exit_codes = bool(begun["launch"]), not begun["launch"]
            elif _ENDS.search(line):
                self.has_open_launch = False
