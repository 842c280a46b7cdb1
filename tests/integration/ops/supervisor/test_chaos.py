"""Kills a rank, the launcher or the supervisor at a random moment, again and again. A round is one kill."""

import collections
import contextlib
import os
import random
import signal
import time
from typing import NamedTuple

import psutil
import pytest

from tests.support import steady_job
from tests.support.ranks import Ranks, free_port
from tests.support.supervising import supervise

pytestmark = [pytest.mark.long, pytest.mark.extended]

ROUNDS = int(os.environ.get("DS_GUARD_CHAOS_ROUNDS", 3))
ROUNDS_A_RUN = 5
TIMEOUT = 400
VICTIMS = ("rank", "launcher", "supervisor")
FLAGS = ("--max-restarts", 20, "--max-fruitless", 20, "--grace", 2)


class Mark(NamedTuple):
    word: str
    step: int
    pid: int
    time: float


class Chaos:
    """One supervised run, and the kills that it suffers."""

    def __init__(self, directory, command, draw):
        self._directory, self._command, self._draw = directory, command, draw
        self._earlier_ranks = set()
        self.jobs = []
        self._supervise()

    def _supervise(self):
        self.jobs.append(supervise(self._directory, self._command, *FLAGS, name=f"job-{len(self.jobs)}"))

    def marks(self):
        lines = (self._directory / "marks").read_text().split("\n")[:-1]
        return [
            Mark(word, int(step), int(pid), float(time)) for word, step, pid, time in map(str.split, lines)
        ]

    def _wait_for(self, word, count):
        """The marks of the newest attempt, once it has made so many, or has nothing left to do."""
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline and self.jobs[-1].process.poll() is None:
            marks = [mark for mark in self.marks() if mark.pid not in self._earlier_ranks]
            words = collections.Counter(mark.word for mark in marks)
            if words[word] >= count or words["trained"]:
                return marks
            time.sleep(0.002 if words["resumed"] else 0.02)
        return self.jobs[-1].finish(expected=f"{count} times {word}", timeout=0)

    def _first_duration(self, first, second):
        times = {mark.word: mark.time for mark in self.marks()[::-1] if mark.word in (first, second)}
        return min(1, times[second] - times[first]) if len(times) == 2 else 0.02

    def kill(self, victim):
        """Returns what the ranks were doing."""
        draw = self._draw
        (moment,) = draw.choices(["starting", "stepping", "saving"], [1, 2, 5])
        ranks = self._wait_for("starting", 2)
        if moment == "starting":
            time.sleep(draw.uniform(0, 5))
        else:
            self._wait_for(moment, 2 * draw.randint(1, 3))
            span = ("saving", "saved") if moment == "saving" else ("resumed", "saving")
            time.sleep(draw.random() * self._first_duration(*span))
        rank = psutil.Process(draw.choice(sorted({mark.pid for mark in ranks})))
        supervisor = psutil.Process(self.jobs[-1].process.pid)
        launchers = rank.parents()[: rank.parents().index(supervisor)]
        {"rank": rank, "launcher": draw.choice(launchers), "supervisor": supervisor}[victim].kill()
        marks = self.marks()
        self._earlier_ranks |= {mark.pid for mark in marks}
        if victim == "supervisor":
            self.jobs[-1].process.wait()
            self._supervise()
        return next(mark.word for mark in marks[::-1] if mark.pid == rank.pid)

    def finish(self):
        self._wait_for("starting", 2)
        (self._directory / "may-finish").touch()
        self.jobs[-1].finish(timeout=TIMEOUT)
        for job in self.jobs[:-1]:
            job.finish(expected=-signal.SIGKILL)


def undisturbed(directory, *setup):
    os.chdir(directory)
    return steady_job.train(*setup, guarded=False)


def draw_run(draw):
    kind = draw.choice(["loop", "loop", "one-tag", "trainer"])
    precision = draw.choice(["fp32", "bf16"] if kind == "trainer" else ["fp32", "bf16", "fp16"])
    torchrun = ["torchrun", "--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 2]
    deepspeed = ["deepspeed", "--master_port", free_port(), "--num_accelerators", 2]
    launcher = draw.choice([torchrun, torchrun, deepspeed])
    return [*launcher, "--module", steady_job.__name__], (kind, precision, draw.randint(0, 3))


@pytest.mark.parametrize("seed", range(-(-ROUNDS // ROUNDS_A_RUN)))
def test_run_ends_with_the_weights_of_an_undisturbed_one(tmp_path, seed):
    draw = random.Random(seed)
    launch, setup = draw_run(draw)
    (tmp_path / "twin").mkdir()
    with contextlib.closing(Ranks(2, "cpu")) as ranks:
        expected = ranks.run(undisturbed, tmp_path / "twin", *setup, timeout=TIMEOUT)

    (tmp_path / "marks").touch()
    chaos = Chaos(tmp_path, [*launch, *setup], draw)
    rounds = min(ROUNDS_A_RUN, ROUNDS - seed * ROUNDS_A_RUN)
    victims = [*draw.sample(VICTIMS, 3), *draw.choices(VICTIMS, k=2)][:rounds]
    kills = [f"{victim} while {chaos.kill(victim)}" for victim in victims]
    print(launch[0], *setup, "killed:", ", ".join(kills))
    chaos.finish()

    assert [(tmp_path / f"weights-{rank}").read_text() for rank in (0, 1)] == expected
    saved = 0
    for mark in chaos.marks():
        assert mark.word != "doubled", "two trainers ran at once"
        assert mark.word != "resumed" or mark.step >= saved, "a finished save was lost"
        if mark.word == "saved":
            saved = mark.step
        elif (mark.word, setup[0]) == ("saving", "one-tag"):
            # The script itself gives up its only checkpoint.
            saved = 0
