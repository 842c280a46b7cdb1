"""Keeps a failure of the guard's own code from ending a run."""

from __future__ import annotations

import logging
import re
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from ds_guard.escaping import printable

logger = logging.getLogger("ds_guard")

_MAX_WARNINGS_PER_ACTIVITY = 10
_warned: dict[str, set[str]] = defaultdict(set)


def log_failure(activity: str, error: Exception) -> None:
    """Warn once of each different failure. Two that differ only in their numbers count as one."""
    known, failure = _warned[activity], re.sub(r"0x[0-9a-f]+|\d+", "", repr(error))
    if failure not in known and len(known) < _MAX_WARNINGS_PER_ACTIVITY:
        known.add(failure)
        logger.warning("ds_guard: %s failed (%s); the run goes on", activity, printable(repr(error)))
    if logger.isEnabledFor(logging.DEBUG):
        lines = "".join(traceback.format_exception(error)).rstrip("\n").split("\n")
        logger.debug("ds_guard: %s failed\n  %s", activity, "\n  ".join(map(printable, lines)))


@contextmanager
def never_failing(activity: str) -> Iterator[None]:
    """Log an exception and go on. A rank that raised alone would hang its peers."""
    try:
        yield
    except Exception as error:
        log_failure(activity, error)
