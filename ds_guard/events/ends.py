"""A list of bounded length, for the events of a run of any length."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Ends(Generic[Item]):
    """The first and the last `size` items: how trouble began, and how it ended."""

    def __init__(self, size: int) -> None:
        self.count = 0
        self._size = size
        self._first: list[Item] = []
        self._last: deque[Item] = deque(maxlen=size)

    def add(self, item: Item) -> None:
        (self._first if self.count < self._size else self._last).append(item)
        self.count += 1

    def __iter__(self) -> Iterator[Item]:
        return iter([*self._first, *self._last])

    @property
    def omitted(self) -> int:
        return max(0, self.count - 2 * self._size)

    @property
    def last(self) -> Item | None:
        items = self._last or self._first
        return items[-1] if items else None
