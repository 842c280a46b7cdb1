"""Reads a launch's flags and keys, with a framework's defaults for those that it leaves out."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ds_guard.config.values import INVALID, UNKNOWN, as_bool, as_float, as_int, is_finite
from ds_guard.errors import UsageError
from ds_guard.launch.trainer_arguments import Convert, as_text
from ds_guard.lint.job import Job

_NOTHING = ("none", "null", "")


class Unread(NamedTuple):
    """An option that is given, and whose value cannot be used."""

    spelling: str
    written: Any
    """UNKNOWN if it cannot be known."""


def known_variable(job: Job, name: str) -> str | None:
    """Return a known variable of the environment. ms-swift's recipes may give it in their ENV block."""
    given = job.variable(name) or job.launch.arguments.given.get(f"ENV.{name}")
    return None if given is None or given.value is UNKNOWN else str(given.value)


class Options:
    """Only the names in `defaults` can be read, so a test of that table covers all that a description uses.

    `spellings` holds other names for the same option. A script's `fixed` values go before the launch's, and
    its `declared` ones after them.
    """

    def __init__(
        self,
        job: Job,
        defaults: Mapping[str, Any],
        spellings: Mapping[str, tuple[str, ...]] | None = None,
        fixed: Mapping[str, Any] | None = None,
        declared: Mapping[str, Any] | None = None,
    ) -> None:
        self.job = job
        self._defaults, self._spellings = defaults, spellings or {}
        self.fixed, self._declared = dict(fixed or {}), declared or {}
        self.unknown: dict[str, Unread] = {}
        """The options that were read and whose value cannot be known or is not understood."""

    def is_given(self, name: str) -> bool:
        return self._find(name) is not None

    def switch(self, name: str) -> bool:
        return bool(self.value(name, as_bool))

    def count(self, name: str) -> int | None:
        """Return a positive number. None if there is none or it cannot be known."""
        value = self.value(name, as_int)
        return int(value) if name not in self.unknown and value and value > 0 else None

    def number(self, name: str) -> float:
        value = self.value(name, as_float)
        return float(value) if is_finite(value) else 0.0

    def share(self, name: str) -> float:
        """Return a number from 0 to below 1. Raises UsageError for any other."""
        if not 0 <= (value := self.number(name)) < 1:
            raise UsageError(f"{name} must be at least 0 and less than 1, not {value}")
        return value

    def text(self, name: str) -> str:
        return str(self.value(name, as_text) or "")

    def choice(self, name: str, known: Collection[str]) -> str:
        """Return one of the known words, or else the default."""
        return str(self.value(name, lambda value: value if str(value) in known else INVALID) or "")

    def names(self, name: str) -> tuple[str, ...]:
        """Return the items of a list, or of a text with commas."""
        return tuple(word for item in self.items(name) for word in re.findall(r"[^\s,\[\]\"']+", item))

    def items(self, name: str) -> tuple[str, ...]:
        value = self.value(name, lambda value: value)
        return tuple(map(str, value if isinstance(value, (list, tuple)) else [value] if value else []))

    def patterns(self, name: str) -> tuple[str, ...]:
        """Return regular expressions. Raises UsageError for one that is malformed."""
        for pattern in self.items(name):
            try:
                re.compile(pattern)
            except (re.error, RecursionError, OverflowError) as error:
                raise UsageError(
                    f"{name} holds {pattern!r}, which is no regular expression: {error}"
                ) from None
        return self.items(name)

    def targets(self, name: str) -> tuple[tuple[str, ...], str | None]:
        """Return the names of modules for PEFT, or else the regular expression that stands for them."""
        items = self.items(name)
        is_pattern = len(items) == 1 and re.search(r"[\\(|*+]", items[0])
        return ((), self.patterns(name)[0]) if is_pattern else (self.names(name), None)

    def mapping(self, name: str) -> Mapping[str, Any]:
        return dict(self.value(name, _as_mapping) or {})

    def variable(self, name: str) -> str | None:
        return known_variable(self.job, name)

    def value(self, name: str, convert: Convert) -> Any:
        """Return the default in place of a value that cannot be known."""
        default, found = self._defaults[name], self._find(name)
        if found is None:
            return default
        spelling, written = found
        if written is None or (isinstance(written, str) and written.lower() in _NOTHING):
            return None
        value = written if written is UNKNOWN else convert(written)
        if value is UNKNOWN or value is INVALID:
            self.unknown[name] = Unread(spelling, written)
            return default
        return value

    def _find(self, name: str) -> tuple[str, Any] | None:
        spellings, given = (name, *self._spellings.get(name, ())), self.job.launch.arguments.given
        found = [(one, self.fixed[one]) for one in spellings if one in self.fixed]
        for one in filter(given.__contains__, spellings):
            # The linter marks as unknown each argument whose default the script declares again.
            if given[one].value is not UNKNOWN or given[one].word or one not in self._declared:
                found.append((given[one].name, given[one].value))
        found += [(one, self._declared[one]) for one in spellings if one in self._declared]
        return found[0] if found else None


def subcommand(job: Job, program: str) -> str | None:
    """Return the `sft` of `swift sft`, of `swift/cli/sft.py` or of `-m trl.scripts.sft`."""
    words = " ".join(word.text for word in job.launch.command.words) if job.launch.command else ""
    found = re.search(rf"(?:^|[ /]){program}(?: |[./](?:cli|scripts)[./])(\w+)", words)
    return found[1] if found else None


def _as_mapping(value: Any) -> Any:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return INVALID
    return value if isinstance(value, dict) else INVALID
