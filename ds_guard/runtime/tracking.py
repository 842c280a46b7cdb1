"""`track`: the one line that lets incidents name the examples of any loader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from ds_guard.runtime.adapters.loaders import is_loader, track_loader
from ds_guard.runtime.data.batches import start_tracking
from ds_guard.runtime.data.rows import BatchLayout

Loader = TypeVar("Loader", bound=Iterable[Any])


def track(loader: Loader, tokenizer: Any = None) -> Loader:
    """Call it before the loop, and draw from what it returns.

    A torch `DataLoader` comes back as it is. The examples of any other iterable of batches are named by their
    place in it. `tokenizer` serves `show_tokens`.
    """
    if not isinstance(loader, Iterable):
        raise TypeError(f"track takes a loader or an iterable of batches, not {type(loader).__name__}")
    result: Any = loader
    if is_loader(loader):
        batches = track_loader(loader)
    else:
        result = (_CountedWithLength if isinstance(loader, Sized) else _Counted)(loader)
        batches = start_tracking(result, result)
    batches.is_asked_for = True
    batches.tokenizer = tokenizer or batches.tokenizer
    return result  # type: ignore[no-any-return]


class _Counted:
    """Passes on an iterable's batches, and counts their rows."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._running: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._loader, Iterator):
            self._running = self._running or self._counted()
            return self._running
        return self._counted()

    def __next__(self) -> Any:
        self._running = self._running or self._counted()
        return next(self._running)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def _counted(self) -> Iterator[Any]:
        place = 0
        for batch in self._loader:
            start_tracking(self, self).add(batch, None, place)
            place += BatchLayout.of([batch], {}).rows or 1
            yield batch


class _CountedWithLength(_Counted):
    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True
