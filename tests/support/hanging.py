"""Real ranks that are left to hang, and the notices that they write."""

import os
import signal
import time
from multiprocessing.connection import wait

import pytest

from ds_guard.events.reader import read_events
from tests.support.ranks import Ranks

GATE = "gate"


def notices(run_dir, topic):
    if not (run_dir / "events.jsonl").exists():
        return []
    return [event for event in read_events(run_dir) if event.type == "notice" and event.topic == topic]


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition was never met"
        time.sleep(0.05)
    return found


class HangingRanks(Ranks):
    def notice_of(self, function, run_dir, *args, goes_on=True):
        """Call `function(run_dir, *args)` on every rank, and return the hang that they report.

        A rank that is stopped, or is opening `run_dir / GATE`, then goes on, or else all are killed.
        """
        os.mkfifo(run_dir / GATE)
        if not self._workers:
            self._start()
        pipes = [pipe for _, pipe in self._workers]

        def reported():
            for pipe in wait(pipes, timeout=0):
                pytest.fail(f"rank {pipes.index(pipe)} did not hang: {pipe.recv()[1]}", pytrace=False)
            return notices(run_dir, "hang")

        has_returned = False
        try:
            for pipe in pipes:
                pipe.send((function, (run_dir, *args), {}))
            wait_until(reported)
            if goes_on:
                with open(run_dir / GATE, "r+b", buffering=0):
                    for process, _ in self._workers:
                        os.kill(process.pid, signal.SIGCONT)
                    has_returned = bool(self._collect(time.monotonic() + 90))
        finally:
            if not has_returned:
                self.close()
        (notice,) = notices(run_dir, "hang")
        return notice
