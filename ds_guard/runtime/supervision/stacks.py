"""Reads the training thread's stack from another thread."""

from __future__ import annotations

import sys
import threading
import traceback
from collections import deque
from types import FrameType

from ds_guard.liveness.stacks import frames_of, shows_slow_work

_SHOWN_FRAMES = 40
_LOOKS_REMEMBERED = 10
# A loop that polls and sleeps is seen in one or two places.
_PLACES_WHEN_BUSY = 3


class StackSampler:
    """Looks at the stack again and again during one standstill, to tell work from waiting."""

    def __init__(self) -> None:
        self._places: deque[tuple[str, ...]] = deque(maxlen=_LOOKS_REMEMBERED)
        self._were_slow: deque[bool] = deque(maxlen=_LOOKS_REMEMBERED)

    @property
    def has_slow_work(self) -> bool:
        return any(self._were_slow) or len(set(self._places)) >= _PLACES_WHEN_BUSY

    def look(self, thread: int) -> str:
        entries = traceback.StackSummary.extract(iter(_training_frames(thread))).format()
        whole = "".join(entries)
        self._places.append(tuple(frame.path + frame.function for frame in frames_of(whole)))
        self._were_slow.append(shows_slow_work(whole))
        return "".join(entries[-_SHOWN_FRAMES:])


def _training_frames(thread: int) -> list[tuple[FrameType, int]]:
    innermost = sys._current_frames()  # noqa: SLF001
    frames = _frames(innermost.get(thread))
    if frames and frames[-1][0].f_code.co_name == "_engine_run_backward":
        # On an accelerator the backward pass goes on in a thread that Python did not start.
        started = {one.ident for one in threading.enumerate() if not one.name.startswith("Dummy-")}
        frames += next((_frames(frame) for ident, frame in innermost.items() if ident not in started), [])
    innermost.clear()  # it holds this very frame, and the cycle would keep the others' tensors alive
    return frames


def _frames(innermost: FrameType | None) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_stack(innermost))[::-1] if innermost else []
