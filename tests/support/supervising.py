"""Runs the real `ds-guard supervise`, and finds whatever it leaves behind."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ds_guard.events.reader import read_events
from tests.support import ROOT
from tests.support.ranks import free_port

BIN = Path(sys.executable).parent
_STARTUP = Path(__file__).parent / "startup"
_MARK = "DS_GUARD_TEST_DIRECTORY"


def job_environment():
    import_paths = [os.environ.get("PYTHONPATH"), str(ROOT), str(_STARTUP)]
    return {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cpu",
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, import_paths)),
    }


class Job:
    """A command whose processes all carry a mark in their environment."""

    def __init__(self, directory, words, name="job"):
        self.directory = directory
        self._log = directory / f"{name}.log"
        self._mark = str(self._log)
        environment = {**job_environment(), _MARK: self._mark}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, words)), cwd=directory, env=environment, stdout=log, stderr=subprocess.STDOUT
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, text, timeout=60):
        deadline = time.monotonic() + timeout
        while text not in self.output:
            if time.monotonic() > deadline:
                self._kill_leftovers()
                pytest.fail(f"never printed {text!r}:\n{self.output}")
            time.sleep(0.05)

    def finish(self, expected=0, timeout=60, leftovers=()):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        status, left = self.process.returncode, self._kill_leftovers()
        self.process.wait()
        # `cat` passes on what the leftovers print.
        left = [words for words in left if words != ["cat"] or not leftovers]
        assert (status, left) == (expected, list(leftovers)), self.output[-6000:]
        return self

    def events(self, kind):
        return [event for event in read_events(self.directory / "run") if event.type == kind]

    def _kill_leftovers(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    found.append(process.cmdline())
                    process.kill()
        return found


def supervise(directory, command, *flags, name="job", under=()):
    words = [BIN / "ds-guard", "supervise", "--run-dir", "run", "--backoff", "0", *flags, "--", *command]
    return Job(directory, [*under, *words], name)


def torchrun(ranks):
    return ["torchrun", "--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", ranks]


def deepspeed_launcher(ranks):
    return ["deepspeed", "--master_port", free_port(), "--num_accelerators", ranks]


def first_lines(job):
    """What the supervisor says of each failed attempt."""
    return re.findall(r"ds_guard: attempt \d+ failed \(\w+\): (.*)", job.output)


def documented_first_lines(heading):
    """The table under a heading of docs/unattended.md, from what was planted to the first line."""
    section = (ROOT / "docs/unattended.md").read_text().partition(f"# {heading}\n")[2].partition("\n#")[0]
    return dict(re.findall(r"^\| ([^|]+) \| `(.+)` \|$", section, re.MULTILINE))


def is_as_documented(line, documented):
    """An ellipsis in the docs stands for what differs between runs, such as a pid."""
    return bool(re.fullmatch(".*".join(map(re.escape, documented.split("…"))), line))
