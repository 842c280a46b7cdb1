"""Shows status and progress on one line that redraws on a terminal."""

from __future__ import annotations

import contextlib
import math
import shutil
import sys
import time
from typing import TextIO

from ds_guard.escaping import printable

_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 30.0
_ERASE_LINE = "\r\x1b[K"


class StatusLine:
    """Redraws on a terminal. In a log it prints a new line now and then."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_terminal = stream.isatty()
        self._shown = ""
        self._shown_at = -math.inf

    def show(self, text: str, *, urgent: bool = False) -> None:
        interval = _REDRAW_SECONDS if self._is_terminal else _LOG_SECONDS
        if text == self._shown or (not urgent and time.monotonic() - self._shown_at < interval):
            return
        self._shown, self._shown_at = text, time.monotonic()
        if self._is_terminal:
            # A line that wraps cannot be redrawn.
            self._stream.write(_ERASE_LINE + printable(text)[: shutil.get_terminal_size().columns - 1])
        else:
            self._stream.write(printable(text) + "\n")
        self._stream.flush()

    def clear(self) -> None:
        if self._is_terminal and self._shown:
            self._stream.write(_ERASE_LINE)
            self._stream.flush()
        self._shown = ""

    def finish(self, text: str) -> None:
        """Leave `text` as the last line."""
        if self._is_terminal or text != self._shown:
            self.clear()
            print(printable(text), file=self._stream, flush=True)


class ProgressLine:
    """Shows how far a job is on stderr, if that is a terminal, and erases it at the end of `with`."""

    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._line = StatusLine(sys.stderr) if sys.stderr and sys.stderr.isatty() else None

    def advance(self, amount: int, note: str = "") -> None:
        self._done += amount
        if self._line:
            share = min(1, self._done / (self._total or 1))
            with contextlib.suppress(OSError):  # the job goes on when its terminal has hung up
                self._line.show(f"{self._label} {progress_bar(share)} {note}".rstrip())

    def __enter__(self) -> ProgressLine:
        return self

    def __exit__(self, *_error: object) -> None:
        if self._line:
            with contextlib.suppress(OSError):
                self._line.clear()


def progress_bar(share: float, width: int = 20) -> str:
    filled = int(share * width)
    return f"[{'#' * filled}{'-' * (width - filled)}] {int(share * 100)}%"
