"""Kills a rank, the launcher or the supervisor at a random moment, again and again. A round is one kill."""

import collections
import contextlib
import hashlib
import os
import random
import signal
import time

import psutil
import pytest

import ds_guard
from tests.support import steady_job
from tests.support.ranks import Ranks
from tests.support.supervising import deepspeed_launcher, supervise, torchrun

pytestmark = pytest.mark.long

ROUNDS = int(os.environ.get("DS_GUARD_CHAOS_ROUNDS", 10))
ROUNDS_A_RUN = 5
# CI's few runs are of the first kinds.
KINDS = ("engines", "folds-in-one-folder", "stages", "trainer", "loop", "folds", "one-tag")
TIMEOUT = 400
VICTIMS = ("rank", "launcher", "supervisor")
FLAGS = ("--max-restarts", 20, "--max-fruitless", 20, "--grace", 2)


class Chaos:
    """One supervised run, and the kills that it suffers."""

    def __init__(self, directory, command, draw, saves_to_a_kill):
        self._saves_to_a_kill = saves_to_a_kill
        self._directory, self._command, self._draw = directory, command, draw
        self._earlier_ranks = set()
        self.jobs = []
        self._supervise()

    def _supervise(self):
        self.jobs.append(supervise(self._directory, self._command, *FLAGS, name=f"job-{len(self.jobs)}"))

    def marks(self):
        return steady_job.read_marks(self._directory)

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
            self._wait_for(moment, 2 * draw.randint(1, self._saves_to_a_kill))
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


def save_as_a_bystander(directories, precision, stage):
    """Leave further checkpoints of another run's model of the same shape, one of them damaged."""
    model, config = steady_job.build_model(seed=7), steady_job.job_config(precision, stage)
    engine = ds_guard.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    for directory in directories:
        for engine.global_steps in (900, 1000):
            engine.save_checkpoint(directory, save_latest=False)
        if engine.global_rank == 0:
            os.truncate(next(directory.glob("global_step900/*model_states.pt")), 100)


def stamps(folders):
    """DeepSpeed itself writes its conversion scripts anew at each save, beside the checkpoints."""
    files = (
        path for folder in folders for path in folder.rglob("*") if path.is_file() and path.suffix != ".py"
    )
    return {path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest()) for path in files}


def finished_directories(directory, kind):
    """Return those of the stages or folds that a later one has followed."""
    part = max(mark.part for mark in steady_job.read_marks(directory))
    return [directory / name for name in steady_job.DIRECTORIES[kind][:part] if name != "saves"]


def draw_run(draw, kind):
    precision = draw.choice(["fp32", "bf16"] + ["fp16"] * (kind not in steady_job.TRAINER_KINDS))
    launcher = draw.choice([torchrun, torchrun, deepspeed_launcher])(2)
    return [*launcher, "--module", steady_job.__name__], (kind, precision, draw.randint(0, 3))


def assert_no_save_was_lost(marks, kind):
    saved = collections.Counter()
    for mark in marks:
        assert mark.word != "resumed" or mark.step >= saved[mark.part], "a finished save was lost"
        if mark.word == "saved":
            saved[mark.part] = mark.step
        # These scripts themselves give up their only checkpoint, or those of the folds before.
        elif (mark.word, kind) == ("saving", "one-tag"):
            saved.clear()
        elif (mark.word, kind) == ("saving", "folds-in-one-folder"):
            saved.update({part: -saved[part] for part in range(mark.part)})


@pytest.mark.parametrize("seed", range(-(-ROUNDS // ROUNDS_A_RUN)))
def test_run_ends_with_the_weights_of_an_undisturbed_one(tmp_path, seed):
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    launch, setup = draw_run(draw, kind)
    expected = steady_job.undisturbed_weights(tmp_path / "twin", *setup)
    directories = sorted({tmp_path / name for name in steady_job.DIRECTORIES[kind]})
    with contextlib.closing(Ranks(2, "cpu")) as ranks:
        ranks.run(save_as_a_bystander, directories, *setup[1:], timeout=TIMEOUT)
    of_others = stamps(directories)

    chaos = Chaos(
        tmp_path, [*launch, *setup], draw, saves_to_a_kill=7 if kind == "folds-in-one-folder" else 3
    )
    rounds = min(ROUNDS_A_RUN, ROUNDS - seed * ROUNDS_A_RUN)
    kills = []
    for victim in [*draw.sample(VICTIMS, 3), *draw.choices(VICTIMS, k=2)][:rounds]:
        kills.append(f"{victim} while {chaos.kill(victim)}")
        of_others = stamps(finished_directories(tmp_path, kind)) | of_others
    print(launch[0], *setup, "killed:", ", ".join(kills))
    chaos.finish()

    assert [(tmp_path / f"weights-{rank}").read_text() for rank in (0, 1)] == expected
    assert of_others.items() <= stamps(directories).items(), "a file of another lineage has changed"
    assert "doubled" not in {mark.word for mark in chaos.marks()}, "two trainers ran at once"
    assert_no_save_was_lost(chaos.marks(), kind)
