"""Keeps a failure of the guard's own code from ending a run."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("ds_guard")

_MAX_WARNINGS_PER_ACTIVITY = 10
_warned: dict[str, set[str]] = defaultdict(set)


def log_failure(activity: str, error: Exception) -> None:
    """Warn once of each different failure. Two that differ only in their numbers count as one."""
    known, failure = _warned[activity], re.sub(r"0x[0-9a-f]+|\d+", "", repr(error))
    if failure not in known and len(known) < _MAX_WARNINGS_PER_ACTIVITY:
        known.add(failure)
        logger.warning("ds_guard: %s failed (%r); the run goes on", activity, error)
    logger.debug("ds_guard: %s failed", activity, exc_info=error)


@contextmanager
def never_failing(activity: str) -> Iterator[None]:
    """A rank that raised alone would hang its peers, so side work only logs its failure."""
    try:
        yield
    except Exception as error:
        log_failure(activity, error)
