"""The scan on several cores: the same problems as torch finds, and no worker left behind."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import tracemalloc
import zlib

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_guard.checkpoints import readers
from ds_guard.checkpoints.contents import content_problems
from ds_guard.checkpoints.crc import share_of_crc
from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.checkpoints.stretches import STRETCH_BYTES

MODEL_FILE = "mp_rank_00_model_states.pt"
PER_STRETCH = STRETCH_BYTES // 4
EXPECTED = [("huge", 4, 1), ("strided", 1, 0), ("small.299", 0, 1)]
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def save(folder, module):
    folder.mkdir(exist_ok=True)
    torch.save({"module": module, "global_steps": 1}, folder / MODEL_FILE)
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """One file, which is nearly all one tensor."""
    huge = torch.ones(24 * PER_STRETCH + 5)
    huge[[0, 20 * PER_STRETCH - 1, 20 * PER_STRETCH, -1]] = math.nan
    huge[22 * PER_STRETCH + 1] = -math.inf
    small = {f"small.{index}": torch.tensor([math.inf if index == 299 else 1.0]) for index in range(600)}
    return save(tmp_path_factory.mktemp("large"), {"huge": huge, "strided": huge[:9000:3], **small})


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(readers, "usable_cores", lambda: 4)
    yield
    assert not workers()


def workers(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        try:
            found += [child] if "-I" in child.cmdline() else []
        except psutil.NoSuchProcess:
            continue
    return found


class Watcher:
    """A `progress` that holds the scan until its first worker is up, and then calls `act` once."""

    def __init__(self, act=lambda worker: None):
        self.act, self.worker, self.nbytes = act, None, 0

    def __call__(self, _path, nbytes):
        self.nbytes += nbytes
        if nbytes and self.worker is None and (found := workers()):
            self.worker = found[0]
            while self.worker.status() != psutil.STATUS_SLEEPING:
                time.sleep(0.01)
            self.act(self.worker)


def found_in(folder, progress=lambda _path, _nbytes: None):
    return [
        (one.tensor or one.kind, one.nan, one.inf) for one in content_problems(Checkpoint(folder), progress)
    ]


@given(st.lists(st.binary(max_size=600), max_size=5))
def test_shares_add_up_to_zlibs_crc(parts):
    total = 0
    for index, part in enumerate(parts):
        total ^= share_of_crc(zlib.crc32(part), sum(map(len, parts[index + 1 :])))
    assert total == zlib.crc32(b"".join(parts))


def test_workers_read_a_part_of_one_tensor_and_the_counts_are_exact(large, monkeypatch):
    own, read_stretch = [], readers.read_stretch
    monkeypatch.setattr(readers, "read_stretch", lambda fd, one: own.append(one) or read_stretch(fd, one))
    watcher = Watcher()
    assert found_in(large, watcher) == EXPECTED
    assert watcher.nbytes == 24 * STRETCH_BYTES + 4 * 605
    assert sum(one.nbytes for one in own if not one.counts_all) <= watcher.nbytes - STRETCH_BYTES
    assert not watcher.worker.is_running()


@pytest.mark.parametrize(("cores", "is_large"), [(1, True), (4, False)], ids=["one core", "small files"])
def test_no_worker_starts_where_it_would_not_help(large, tmp_path, monkeypatch, cores, is_large):
    monkeypatch.setattr(readers, "usable_cores", lambda: cores)
    for index in range(20):
        torch.save({"w": torch.ones(8)}, tmp_path / f"layer_{index:02}-model_00-model_states.pt")
    watcher = Watcher()
    assert found_in(large if is_large else save(tmp_path, {}), watcher) == (EXPECTED if is_large else [])
    assert watcher.worker is None


def test_one_wrong_bit_anywhere_in_a_huge_tensor_is_corruption(tmp_path):
    save(tmp_path, {"huge": torch.zeros(16 * PER_STRETCH)})
    assert found_in(tmp_path, Watcher()) == []
    with open(tmp_path / MODEL_FILE, "r+b", buffering=0) as file:
        for stretch in (0, 10, 11, 15):
            os.pwrite(file.fileno(), b"\x01", stretch * STRETCH_BYTES + 5000)
            assert found_in(tmp_path, Watcher()) == [("corrupt", 0, 0)]
            os.pwrite(file.fileno(), b"\x00", stretch * STRETCH_BYTES + 5000)


def test_memory_does_not_grow_with_a_tensor(large):
    tracemalloc.start()
    found_in(large)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * STRETCH_BYTES


@pytest.mark.parametrize("with_jobs", [False, True])
def test_a_killed_worker_changes_nothing(large, with_jobs):
    watcher = Watcher(lambda worker: worker.suspend() if with_jobs else worker.kill())

    def progress(path, nbytes):
        watcher(path, nbytes)
        if with_jobs and watcher.nbytes >= 16 * STRETCH_BYTES and watcher.worker.is_running():
            watcher.worker.kill()

    assert found_in(large, progress) == EXPECTED


@pytest.mark.parametrize("executable", ["/no/such/python", "/bin/false", ""])
def test_the_scan_needs_no_worker(large, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert found_in(large) == EXPECTED


def test_workers_do_not_read_a_file_that_has_taken_the_name(tmp_path):
    folder = save(tmp_path / "clean", {"huge": torch.zeros(16 * PER_STRETCH)})
    other = save(tmp_path / "other", {"huge": torch.full((16 * PER_STRETCH,), math.nan)})
    assert found_in(folder, Watcher(lambda _: os.replace(other / MODEL_FILE, folder / MODEL_FILE))) == []


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, OSError, KeyboardInterrupt])
def test_an_error_of_progress_is_raised_and_is_no_problem_of_the_file(large, kind):
    def interrupt(_worker):
        raise kind

    watcher = Watcher(interrupt)
    with pytest.raises(kind) as _held:
        found_in(large, watcher)
    assert not watcher.worker.is_running()


def test_stopping_at_the_first_problem_ends_the_workers(large):
    watcher = Watcher()
    first = next(content_problems(Checkpoint(large), watcher))
    assert first.tensor == "huge"
    assert not watcher.worker.is_running()


def test_a_daemonic_process_has_workers_too(large):
    def scan():
        watcher = Watcher()
        sys.exit(found_in(large, watcher) != EXPECTED or watcher.worker is None)

    process = multiprocessing.get_context("fork").Process(target=scan, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


SCRIPT = """
import pathlib, sys, psutil
from ds_guard.checkpoints.contents import content_problems
from ds_guard.checkpoints.layout import Checkpoint
def progress(path, nbytes):
    if psutil.Process().children():
        print("reading", "torch" in sys.modules or "numpy" in sys.modules, flush=True)
        input()
list(content_problems(Checkpoint(pathlib.Path(sys.argv[1])), progress))
"""


@needs_two_cores
def test_workers_end_with_a_killed_parent(large):
    command = [sys.executable, "-c", SCRIPT, large]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "reading False\n"
        (worker,) = psutil.Process(parent.pid).children()
        parent.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    try:
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass
