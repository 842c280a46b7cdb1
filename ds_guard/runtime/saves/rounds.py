"""Groups the saves of engines that train together, such as an actor's and a critic's.

Engines train together if their steps alternate. A round of saves begins with the first of them, and ends
when an engine that has saved in it takes another step. A restart needs all the saves of a round, or none.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from ds_guard.checkpoints.lineage import new_id


@dataclass(eq=False)
class Saver:
    """One engine's part in the rounds."""

    loads: bool = False
    """Whether the script has asked for a checkpoint of it."""
    has_saved: bool = False
    partners: int | None = None
    """How many others saved in its last round. None before the first, and when a new companion has come."""
    stepped_at: int = 0
    companions: weakref.WeakSet[Saver] = field(default_factory=weakref.WeakSet)

    @property
    def resumed_companions(self) -> int:
        return sum(other.loads and other.has_saved for other in self.companions)


@dataclass
class _Save:
    saver: Saver
    partners: int
    correct: Callable[[int], None]


class Rounds:
    """One for the process."""

    def __init__(self) -> None:
        self._clock = itertools.count(1)
        self._savers: weakref.WeakSet[Saver] = weakref.WeakSet()
        self._round = new_id()
        self._saves: list[_Save] = []

    def note_step(self, saver: Saver) -> None:
        self._savers.add(saver)
        for other in self._savers:
            if other.stepped_at > saver.stepped_at > 0 and other not in saver.companions:
                saver.partners, other.partners = saver.partners or None, other.partners or None
                saver.companions.add(other)
                other.companions.add(saver)
        saver.stepped_at = next(self._clock)
        self.end_round_of(saver)

    def join(self, saver: Saver, correct: Callable[[int], None]) -> tuple[str, int]:
        """Return the round of a save, and how many others are expected to save in it.

        `correct` is called with their real number if the round ends with another.
        """
        save = _Save(saver, self.expected_partners(saver), correct)
        self._saves.append(save)
        saver.has_saved = True
        return self._round, save.partners

    def expected_partners(self, saver: Saver) -> int:
        """Return how many others will have saved in the round of its next save."""
        expected = saver.partners
        if expected is None:  # a script that loads one engine and not another does not save the other
            expected = sum(other.loads or not saver.loads for other in saver.companions)
        return max(expected, self._partners_of(saver))

    def end_round_of(self, saver: Saver) -> None:
        if all(save.saver is not saver for save in self._saves):
            return
        for save in self._saves:
            save.saver.partners = self._partners_of(save.saver)
            if save.saver.partners != save.partners:
                save.correct(save.saver.partners)
        self._round, self._saves = new_id(), []

    def _partners_of(self, saver: Saver) -> int:
        return len({save.saver for save in self._saves if save.saver in saver.companions})
