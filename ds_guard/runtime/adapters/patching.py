"""Replaces attributes, and puts them back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


def _put(owner: Any, name: str, value: Any) -> None:
    """Writes past `__setattr__`, which modules and scripted modules override."""
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Shadow attributes on one instance for the length of a block."""
    before = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            _put(owner, name, value)


class Patches:
    """Changes to other people's objects, all undone together."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make `owner.name(...)` call `around(original, ...)`. The signature stays visible to `inspect`.

        After `undo`, a wrapper that someone has kept or wrapped again only passes its calls on.
        """
        original = getattr(owner, name)
        active: list[Callable[..., Any]] = [around]

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return active[0](original, *args, **kwargs) if active else original(*args, **kwargs)

        self.set(owner, name, wrapper)
        self.on_undo(active.clear)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """`undo` leaves the attribute alone if someone has replaced it since."""
        before = vars(owner).get(name, _ABSENT)
        _put(owner, name, value)

        def put_back() -> None:
            if vars(owner).get(name) is value:
                _put(owner, name, before)

        self.on_undo(put_back)

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_error: object) -> None:
        self.undo()


def do_nothing(*_args: Any, **_kwargs: Any) -> None:
    return None
