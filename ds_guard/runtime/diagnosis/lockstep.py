"""Keeps a replay's collectives from hanging, whatever each rank's replay does."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Sequence

from ds_guard.runtime.collectives import RankGroup

_LEFT = [0, 0]


class RanksPartedError(BaseException):
    """The ranks are no longer at the same collective. It is no Exception, so that no model catches it."""


class Lockstep:
    """Before each collective, all ranks say which one they are about to enter, and with whom.

    A rank that has finished or failed says so once. If any collective would lack a member, all ranks learn it
    in the same exchange, and none enters.
    """

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        self.has_parted = False

    def confirm(self, collective: str, group: Sequence[int] | None = None) -> None:
        members = sorted(group or self._ranks.members)
        own = [zlib.crc32(f"{collective}{members}".encode()), len(members)]
        if len(members) > 1 and (self.has_parted or not self._exchange(own)):
            raise RanksPartedError

    def leave(self) -> None:
        """All ranks must call it when their replay has ended, for whatever reason."""
        if not self.has_parted:
            self._exchange(_LEFT)

    def _exchange(self, own: list[int]) -> bool:
        arrivals = Counter(map(tuple, self._ranks.gather_numbers(own).values()))
        self.has_parted = any(count != size for (_, size), count in arrivals.items())
        return not self.has_parted
