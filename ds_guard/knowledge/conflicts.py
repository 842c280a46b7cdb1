"""Releases that do not work together, or with some setting. The table is conflicts.toml."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ds_guard.config.values import UNKNOWN, is_number
from ds_guard.knowledge.versions import TITLES, Versions

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

DATA_FILE = Path(__file__).with_name("conflicts.toml")
Effect = Literal["crash", "hang", "wrong-result", "memory"]
CONSEQUENCES: dict[Effect, str] = {
    "crash": "the run crashes",
    "hang": "the run hangs",
    "wrong-result": "the run trains wrongly, without a message",
    "memory": "the run needs much more memory",
}


class Conflict(NamedTuple):
    """One entry of the table. The head of conflicts.toml explains the fields."""

    name: str
    releases: Mapping[str, Versions]
    when: Mapping[str, Any]
    effect: Effect
    symptom: str
    remedy: str
    source: str
    evidence: Literal["run", "source"]
    checked: str
    error: str = ""
    provided: str = ""
    lifted_by: str = ""
    is_rare: bool = False
    uses: str = ""


class Match(NamedTuple):
    """A conflict that a job's releases are in, and that its settings do not rule out."""

    conflict: Conflict
    releases: Mapping[str, Versions]
    """What the job has of each package that the conflict names."""
    open_settings: tuple[str, ...]
    """The settings that it needs, and whose value is not known."""

    @property
    def is_certain(self) -> bool:
        return not self.open_settings and not self.conflict.provided

    @property
    def message(self) -> str:
        """As in "with DeepSpeed 0.16.4 and Accelerate 1.6.0, ..."."""
        conflict = self.conflict
        names = " and ".join(f"{TITLES[package]} {versions}" for package, versions in self.releases.items())
        condition = f", if {conflict.provided}" if conflict.provided else ""
        return f"{'in' if len(self.releases) == 1 else 'with'} {names}, {conflict.symptom}{condition}"


@cache
def all_conflicts() -> Mapping[str, Conflict]:
    """Return the table, by name."""
    table = {}
    for name, entry in tomllib.loads(DATA_FILE.read_text(encoding="utf-8")).items():
        releases = {package: Versions.parse(text) for package, text in entry.pop("releases").items()}
        table[name] = Conflict(name, releases, entry.pop("when", {}), **entry)
    return table


def find_conflicts(
    releases: Mapping[str, str | Versions], settings: Mapping[str, Any] | None = None
) -> list[Match]:
    """Return the conflicts that a job is in, or may be in where a setting is absent or UNKNOWN.

    `releases` gives a version or a range for each known package, by its name on PyPI.
    """
    matches = (match_conflict(conflict, releases, settings) for conflict in all_conflicts().values())
    return [match for match in matches if match]


def match_conflict(
    conflict: Conflict, releases: Mapping[str, str | Versions], settings: Mapping[str, Any] | None = None
) -> Match | None:
    """Return None unless every release that the job may have is affected, and no setting rules it out."""
    found = {}
    for package, affected in conflict.releases.items():
        given = releases.get(package, Versions())
        found[package] = Versions.exactly(given) if isinstance(given, str) else given
        if not affected.covers(found[package]):
            return None
    values = {name: UNKNOWN if settings is None else settings.get(name, UNKNOWN) for name in conflict.when}
    if any(value is not UNKNOWN and not _meets(value, conflict.when[name]) for name, value in values.items()):
        return None
    return Match(conflict, found, tuple(name for name, value in values.items() if value is UNKNOWN))


def _meets(value: Any, condition: Any) -> bool:
    if isinstance(condition, list):
        return value in condition
    if not isinstance(condition, dict):
        return bool(value == condition)
    if "above" in condition:
        return bool(is_number(value) and value > condition["above"])
    return not _meets(value, condition["not"])
