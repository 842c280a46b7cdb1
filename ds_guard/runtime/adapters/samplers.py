"""Stands between a loader and its sampler: notes each draw, and exchanges the indices that are left out."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from typing import Any

from ds_guard.runtime.diagnosis.batches import Batches

exclusions: list[Callable[[Batches], list[Set[int]]]] = []
"""Each gives the lists of indices that a loader is to leave out just now."""
_STAND_INS = 1024
_DEEPEST = 8


def samplers_of(loader: Any) -> list[Any]:
    """Frameworks put a sampler inside others, and those inside a new loader."""
    found, level = list[Any](), [loader]
    for _ in range(_DEEPEST):
        inner = (
            getattr(one, name, None) for one in level for name in ("batch_sampler", "sampler", "data_sampler")
        )
        level = list({id(one): one for one in inner if one is not None}.values())
        found += level
    return found


class NotingSampler:
    """Draws as the sampler inside it does. A stand-in is one that it has given, so a split stays apart."""

    def __init__(self, inner: Any, batches: Batches, is_batched: bool) -> None:
        self._inner, self._batches, self._is_batched = inner, batches, is_batched
        self._clean: deque[int] = deque(maxlen=_STAND_INS)
        self.pending: deque[list[int] | None] = deque()
        """The draws whose batches have not arrived."""

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Any]:
        self.pending.clear()
        return self._noted(iter(self._inner))

    def _noted(self, draws: Iterator[Any]) -> Iterator[Any]:
        ahead: deque[Any] = deque()
        is_first = True
        while next_draw := [ahead.popleft()] if ahead else list(itertools.islice(draws, 1)):
            (drawn,) = next_draw
            kept = indices = self._indices(drawn)
            if indices and is_first:
                self._batches.is_shared |= self._gives_a_part(len(indices))
                is_first = False
            if indices and exclusions:
                kept = self._exchanged(indices, draws, ahead)
            self.pending.append(kept)
            yield drawn if kept is None or kept == indices else kept[0] if self._is_one(drawn) else kept

    def _is_one(self, drawn: Any) -> bool:
        return not self._is_batched and not isinstance(drawn, (list, tuple))

    def _indices(self, drawn: Any) -> list[int] | None:
        with suppress(TypeError):  # a dataset may take keys of any kind
            if self._is_one(drawn):
                return [operator.index(drawn)]
            if hasattr(drawn, "__len__"):
                return [operator.index(index) for index in drawn]
        return None

    def _gives_a_part(self, batch_size: int) -> bool:
        counts = (
            getattr(one, name, 1)
            for one in self._batches.samplers
            for name in ("num_replicas", "num_processes")
        )
        if any(isinstance(count, int) and count > 1 for count in counts):
            return True
        try:
            return (len(self._inner) - 1) * batch_size < (self._batches.size or 0) / 2
        except (TypeError, NotImplementedError):
            return False

    def _exchanged(self, indices: list[int], draws: Iterator[Any], ahead: deque[Any]) -> list[int]:
        lists = [listed for exclusion in exclusions for listed in exclusion(self._batches)]

        def allowed(candidates: Any) -> list[int]:
            return [index for index in candidates or () if not any(index in listed for listed in lists)]

        clean = allowed(indices)
        self._clean.extend(clean)
        if len(clean) == len(indices):
            return indices
        stand_ins = clean or allowed(self._clean)
        # The data may begin with a stretch that is left out.
        while (
            not stand_ins
            and len(ahead) <= sum(map(len, lists))
            and (later := list(itertools.islice(draws, 1)))
        ):
            ahead += later
            self._clean.extend(stand_ins := allowed(self._indices(later[0])))
        return [
            index if index in clean or not stand_ins else stand_ins[index % len(stand_ins)]
            for index in indices
        ]
