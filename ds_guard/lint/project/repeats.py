"""Makes one finding of those that one cause gives in several launches."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from ds_guard.lint.finding import Finding, Location


def _key(finding: Finding, project: Hashable) -> Hashable:
    return project, finding.rule, finding.severity, finding.cause


class Repeats:
    """Add every finding before folding any. `project` keeps the causes of different projects apart."""

    def __init__(self) -> None:
        self._places: dict[Hashable, dict[Location, None]] = {}

    def add(self, finding: Finding, project: Hashable) -> None:
        if finding.cause is not None and finding.severity != "advice":
            self._places.setdefault(_key(finding, project), {})[finding.places[0]] = None

    def folded(self, finding: Finding, project: Hashable) -> Finding | None:
        """Return the first finding of a cause with the places of the others, and None for those."""
        places = self._places.get(_key(finding, project), {})
        if len(places) < 2 or finding.places[0] not in places:
            return finding
        if finding.places[0] != next(iter(places)):
            return None
        others = [replace(place, label="also here") for place in list(places)[1:]]
        message = f"{finding.message} (in {len(places)} places)"
        return replace(finding, message=message, places=(*finding.places, *others))
