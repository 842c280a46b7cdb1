"""Notes what a loader's sampler draws, and exchanges the indices that are left out."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from typing import Any

from torch.utils.data import SubsetRandomSampler

from ds_guard.runtime.data.batches import Batches

exclusions: list[Callable[[Batches], list[Set[int]]]] = []
"""Each gives the lists of indices that a loader is to leave out just now."""
_REMEMBERED = 1024
_DEEPEST = 8
# Of torch, torchdata and Accelerate. They split no examples off.
_WHOLE_DATASET_SAMPLERS = (
    "RandomSampler",
    "SequentialSampler",
    "SeedableRandomSampler",
    "DistributedSampler",
    "StatefulDistributedSampler",
)


def samplers_of(loader: Any) -> list[Any]:
    """Return a loader's samplers, outermost first. Frameworks put one inside others."""
    found, level = list[Any](), [loader]
    for _ in range(_DEEPEST):
        inner = (
            getattr(one, name, None) for one in level for name in ("batch_sampler", "sampler", "data_sampler")
        )
        level = list({id(one): one for one in inner if one is not None}.values())
        found += level
    return found


class Draws:
    """The draws of one iterator.

    A stand-in is an index that the same sampler may give, so a split stays apart. It does not depend on the
    earlier draws wherever that can be helped, because a resumed run has not seen those.
    """

    def __init__(self, batches: Batches, loader: Any) -> None:
        self.batches, self.loader = batches, loader
        self.pending: deque[list[int] | None] = deque()
        """The draws whose batches have not arrived."""
        self._ahead: deque[Any] = deque()
        self._earlier: deque[int] = deque(maxlen=_REMEMBERED)
        self._is_first = True

    def begin_epoch(self) -> None:
        self.pending.clear()
        self._ahead.clear()

    def draw(self, next_draw: Callable[[], Any], may_look_ahead: bool) -> Any:
        drawn = self._ahead.popleft() if self._ahead else next_draw()
        kept = indices = self._indices(drawn)
        if indices and self._is_first:
            self._is_first = False
            self.batches.is_shared |= self._gives_a_part(len(indices))
            self.batches.is_indexed_by_lists = self.loader.batch_sampler is None and not self._is_one(drawn)
        if indices and exclusions:
            kept = self._exchanged(indices, self._later(next_draw) if may_look_ahead else ())
        self.pending.append(kept)
        return drawn if kept is None or kept == indices else kept[0] if self._is_one(drawn) else kept

    def _is_one(self, drawn: Any) -> bool:
        return self.loader.batch_sampler is None and not isinstance(drawn, (list, tuple))

    def _indices(self, drawn: Any) -> list[int] | None:
        with suppress(TypeError):  # a dataset may take keys of any kind
            if self._is_one(drawn):
                return [operator.index(drawn)]
            if hasattr(drawn, "__len__"):
                return [operator.index(index) for index in drawn]
        return None

    def _gives_a_part(self, batch_size: int) -> bool:
        samplers = samplers_of(self.loader)
        counts = (getattr(one, name, 1) for one in samplers for name in ("num_replicas", "num_processes"))
        if any(isinstance(count, int) and count > 1 for count in counts):
            return True
        # A resumed trainer wraps the sampler in one that skips some batches.
        whole = next(one for one in samplers if not hasattr(one, "skip_batches"))
        try:
            return (len(whole) - 1) * batch_size < (self.batches.size or 0) / 2
        except (TypeError, NotImplementedError):
            return False

    def _exchanged(self, indices: list[int], later: Iterable[list[int]]) -> list[int]:
        lists = [listed for exclusion in exclusions for listed in exclusion(self.batches)]

        def is_allowed(index: int) -> bool:
            return not any(index in listed for listed in lists)

        clean = list(filter(is_allowed, indices))
        self._earlier.extend(clean)
        if len(clean) == len(indices):
            return indices
        stand_ins = clean
        if not clean and (pool := self._pool()):
            # Spread out, so that one example does not stand in for a whole bad shard.
            start = hash((indices[0], len(pool)))
            rotated = (int(pool[(start + offset) % len(pool)]) for offset in range(len(pool)))
            stand_ins = list(itertools.islice(filter(is_allowed, rotated), len(indices)))
        elif not clean:
            allowed = (
                list(filter(is_allowed, draw)) for draw in itertools.islice(later, sum(map(len, lists)) + 1)
            )
            stand_ins = next(filter(None, allowed), []) or list(filter(is_allowed, self._earlier))
        return [
            index if index in clean or not stand_ins else stand_ins[index % len(stand_ins)]
            for index in indices
        ]

    def _pool(self) -> Sequence[int] | None:
        """Return all indices that the sampler can give, if it is of a kind that is known."""
        sampler = self.loader.sampler if self.loader.batch_sampler is None else self.loader.batch_sampler
        inner = [sampler, *samplers_of(sampler)][-1]
        if type(inner) is SubsetRandomSampler:
            return inner.indices
        if type(inner) in (list, range) and all(isinstance(one, int) for one in inner[:1]):
            return list(inner)
        kind, source = type(inner), getattr(inner, "data_source", getattr(inner, "dataset", None))
        is_known = (
            kind.__module__.startswith(("torch", "accelerate")) and kind.__name__ in _WHOLE_DATASET_SAMPLERS
        )
        return range(self.batches.size or 0) if is_known and source is self.loader.dataset else None

    def _later(self, next_draw: Callable[[], Any]) -> Iterable[list[int]]:
        for place in itertools.count():
            if place == len(self._ahead):
                try:
                    self._ahead.append(next_draw())
                except StopIteration:
                    return
            yield self._indices(self._ahead[place]) or []
