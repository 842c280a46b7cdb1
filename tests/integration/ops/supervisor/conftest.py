import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.support.slurm import Slurm, require_slurm


@pytest.fixture(scope="module")
def slurm_cluster():
    require_slurm()
    with tempfile.TemporaryDirectory() as home, contextlib.closing(Slurm(Path(home))) as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster):
    yield slurm_cluster
    slurm_cluster.cancel_all()
