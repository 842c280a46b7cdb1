"""Hangs under a real launcher, and the first line that the user gets for each."""

import pytest

from tests.support.supervising import (
    documented_first_lines,
    first_lines,
    is_as_documented,
    supervise,
    torchrun,
)

pytestmark = pytest.mark.long

# From the rows of docs/unattended.md to the functions of planted_hangs.py.
HANGS = {
    "A batch that never comes": "load_batch",
    "C code that never returns": "tokenize",
    "`kill -STOP`": "stop",
    "A skipped expert": "skip_expert",
}


def test_the_table_of_hangs_is_true(tmp_path):
    command = [*torchrun(2), "--module", "tests.support.planted_hangs", *HANGS.values()]
    flags = ("--stall-timeout", 6, "--grace", 0.5, "--max-restarts", len(HANGS) - 1, "--max-fruitless", 50)
    job = supervise(tmp_path, command, *flags).finish(expected=1, timeout=600)
    documented = documented_first_lines("Planted hangs")
    assert list(documented) == list(HANGS)
    for planted, said in zip(HANGS, first_lines(job), strict=True):
        assert is_as_documented(said, documented[planted]), (planted, first_lines(job))
    assert [restart.stalled_rank for restart in job.events("restart")] == [1] * (len(HANGS) - 1)
