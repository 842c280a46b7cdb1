"""A status line that redraws on a terminal and stays quiet in a log."""

from __future__ import annotations

import math
import shutil
import time
from typing import TextIO

from ds_guard.escaping import printable

_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 30.0
_ERASE_LINE = "\r\x1b[K"


class StatusLine:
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


def progress_bar(share: float, width: int = 20) -> str:
    filled = int(share * width)
    return f"[{'#' * filled}{'-' * (width - filled)}] {int(share * 100)}%"
