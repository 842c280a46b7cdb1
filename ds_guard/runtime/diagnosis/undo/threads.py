"""Finds what other threads may write during a replay, so that undoing it does not undo their work."""

from __future__ import annotations

import sys
import threading
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType

from ds_guard.runtime.diagnosis.undo.reach import Reach, is_library, names_used

CHANGES_A_CONTAINER = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
    | {"pop", "popleft", "popitem", "remove", "discard", "clear", "rotate"}
)
_MAX_FUNCTIONS = 200


@dataclass
class OtherThreadsWrites:
    """Objects by their id."""

    containers: set[int] = field(default_factory=set)
    attributes: set[tuple[int, str]] = field(default_factory=set)
    draws_on_host: bool = False
    """Whether one of them may draw from Python's or NumPy's global generator."""


def find_other_threads_writes() -> OtherThreadsWrites:
    writes = OtherThreadsWrites()
    for thread, frame in sys._current_frames().items():  # noqa: SLF001
        if thread != threading.get_ident():
            reach, codes = _reach_of(frame)
            if any(map(_changes_containers, codes)):
                writes.containers.update(reach.followed)
            writes.draws_on_host |= any("random" in code.co_names for code in codes)
            writes.attributes.update((owner, name) for name in reach.assigned for owner in reach.followed)
    return writes


def _reach_of(frame: FrameType | None) -> tuple[Reach, set[CodeType]]:
    """Of the functions on a thread's stack, and of those that they name."""
    reach, codes = Reach(budget=None), set()
    while frame is not None:
        if not is_library(frame.f_globals.get("__name__")):
            codes.add(frame.f_code)
            reach.follow(list(frame.f_locals.items()))
            reach.enter(frame.f_code, frame.f_globals)
        frame = frame.f_back
    while len(codes) < _MAX_FUNCTIONS and (function := _next_function(reach, codes)) is not None:
        codes.add(function.__code__)
        reach.enter(function.__code__, function.__globals__)
    return reach, codes


def _next_function(reach: Reach, entered: set[CodeType]) -> FunctionType | None:
    for value in reach.followed.values():
        is_new = type(value) is FunctionType and value.__code__ not in entered
        if (
            is_new
            and not value.__name__.startswith("__")
            and not is_library(value.__globals__.get("__name__"))
        ):
            return value  # type: ignore[no-any-return]
    return None


def _changes_containers(code: CodeType) -> bool:
    by_index = names_used(code, "STORE_SUBSCR", "DELETE_SUBSCR")
    return bool(by_index) or not CHANGES_A_CONTAINER.isdisjoint(code.co_names)
