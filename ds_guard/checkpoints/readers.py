"""Shares the reading of a file's stretches between the caller and a worker on each other core.

Counting NaN holds the GIL, so the workers are processes. Each is a bare interpreter that imports only this
module: nothing is forked from a process with CUDA and threads, and the user's `__main__` is not run again.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import BinaryIO

from ds_guard.checkpoints.cores import usable_cores
from ds_guard.checkpoints.stretches import STRETCH_BYTES, Stretch, Tally, read_stretch

Job = list[Stretch]

_BYTES_BEFORE_WORKERS = 32 * 2**20
"""The caller reads so much in about the time that a worker takes to start."""
_JOBS_PER_WORKER = 2
"""The second keeps a worker busy while the caller does a job itself."""
_MAX_STRETCHES_PER_JOB = 256
"""Jobs and answers then fit in a socket's buffer, so neither side blocks while it sends."""
_WORKER_CODE = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve()"


class Readers:
    """Starts workers as the work grows. The caller does any job that no worker takes or finishes."""

    def __init__(self) -> None:
        self._workers: dict[Connection, _Worker] = {}
        # In a frozen program, `sys.executable` is that program and not Python.
        self._limit = usable_cores() - 1 if sys.executable and not hasattr(sys, "frozen") else 0
        self._own_bytes = 0

    def read(self, file: BinaryIO, stretches: Iterable[Stretch]) -> Iterator[Tally]:
        """Yield the tallies of all parts of the stretches, in any order."""
        try:
            for job in _jobs(stretches):
                if self._free_worker() is None:
                    yield from self._collect(file, timeout=0)
                if worker := self._free_worker():
                    worker.send(file, job)
                else:
                    self._own_bytes += sum(stretch.nbytes for stretch in job)
                    if self._own_bytes > _BYTES_BEFORE_WORKERS and len(self._workers) < self._limit:
                        self._start_worker()
                    yield from _do(file, job)
            while any(worker.jobs for worker in self._workers.values()):
                yield from self._collect(file, timeout=None)
        except BaseException:
            self.close()  # their answers must not be taken for those of the next call
            raise

    def close(self) -> None:
        """End all workers, and wait until they are gone."""
        while self._workers:
            self._workers.popitem()[1].stop()

    def _free_worker(self) -> _Worker | None:
        ready = (worker for worker in self._workers.values() if worker.is_ready)
        worker = min(ready, key=lambda worker: len(worker.jobs), default=None)
        return worker if worker and len(worker.jobs) < _JOBS_PER_WORKER else None

    def _start_worker(self) -> None:
        try:
            worker = _Worker()
        except OSError:  # as at a limit of processes or open files
            self._limit = len(self._workers)
        else:
            self._workers[worker.connection] = worker

    def _collect(self, file: BinaryIO, timeout: float | None) -> Iterator[Tally]:
        """Yield the answers that have come. A dead worker's jobs are done here, so errors are raised."""
        answered = wait(list(self._workers), timeout) if self._workers else []
        for worker in [worker for connection, worker in self._workers.items() if connection in answered]:
            tallies = worker.receive()
            if tallies is None:
                self._workers.pop(worker.connection).stop()
                self._limit -= 1
                tallies = [tally for job in worker.jobs for tally in _do(file, job)]
            yield from tallies


class _Worker:
    """The caller's side of one worker process."""

    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        """Those that were sent and not yet answered, oldest first."""
        self.is_ready = False
        self.connection, other_end = Pipe()
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-B", "-c", _WORKER_CODE, Path(__file__).parents[2]],
                stdin=other_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def send(self, file: BinaryIO, job: Job) -> None:
        self.jobs.append(job)
        with contextlib.suppress(OSError):  # `receive` will find that it has died
            self.connection.send((file.name, _identity(file), job))

    def receive(self) -> list[Tally] | None:
        """Return the tallies of its oldest job, or None if it has died. Its first answer is an empty one."""
        try:
            tallies: list[Tally] = self.connection.recv()
        except (EOFError, OSError):
            return None
        if self.is_ready:
            self.jobs.popleft()
        self.is_ready = True
        return tallies

    def stop(self) -> None:
        self.connection.close()
        self._process.kill()
        self._process.wait()


def serve() -> None:
    """Do the jobs that arrive on stdin. Any error ends the worker, as does the death of its parent."""
    connection = Connection(0)
    connection.send([])
    path, identity, job = connection.recv()
    while True:
        with open(path, "rb") as file:
            if _identity(file) != identity:
                return  # the file has been replaced since the caller opened it
            opened = identity
            while identity == opened:
                connection.send(_do(file, job))
                path, identity, job = connection.recv()


def _do(file: BinaryIO, job: Job) -> list[Tally]:
    return [read_stretch(file.fileno(), stretch) for stretch in job]


def _identity(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_dev, status.st_ino


def _jobs(stretches: Iterable[Stretch]) -> Iterator[Job]:
    """Split long stretches and gather short ones, into jobs of about one size."""
    job, nbytes = [], 0
    for part in (part for stretch in stretches for part in stretch.split()):
        job.append(part)
        nbytes += part.nbytes
        if nbytes >= STRETCH_BYTES or len(job) == _MAX_STRETCHES_PER_JOB:
            yield job
            job, nbytes = [], 0
    if job:
        yield job
