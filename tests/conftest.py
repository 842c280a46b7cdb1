import contextlib
import gc
import os

import pytest
from hypothesis import settings

from tests.support import ROOT
from tests.support.ranks import Ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # Without bytecode, each of the many processes that the tests start would compile its imports anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # On busy cores, gloo's I/O thread preempts the thread whose lock it needs, and then spins.
    # Linux's batch policy, which child processes inherit, has no such preemption.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports torch, whose objects are many and never garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(ROOT / "tests/unit"):
            item.add_marker("fast")
    items.sort(key=lambda item: not item.get_closest_marker("long"))


@pytest.fixture(scope="session")
def one_rank():
    ranks = Ranks(1)
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def two_ranks():
    ranks = Ranks(2)
    yield ranks
    ranks.close()
