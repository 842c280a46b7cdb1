"""What the reader holds, with no monitor and no supervisor around it."""

import random
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_guard.logs.exits import Process
from ds_guard.logs.novelty import Novelty
from ds_guard.logs.reader import LogReader
from ds_guard.logs.state import status_of
from tests.support.logs import bar, parse, read, traceback

PIECES = [
    *(f"step {step}/9 loss {loss}\n" for step in (1, 2, 3) for loss in ("nan", "inf", 0, 1.5)),
    *(bar(step, 9) for step in (0, 1, 5)),
    "{'loss': nan, 'epoch': 0.1}",
    *("\n", "\r", "\r\n", " ", "\v", "\x1b[A", "\x1b[31m", "\x1b]0;title", "\x07", "node1: ", "é█", "info"),
    traceback("KeyError: 3"),
    traceback("OSError: a\nb", label="[rank1]: "),
    "Exception ignored in: <f>\n",
    "Fatal Python error: Aborted\n",
    "failed (exitcode: -9) local_rank: 1 (pid: 12)\n",
    "Saving model checkpoint to out/checkpoint-3\n",
    "ds_guard: step 2 skipped: x\n  hint  loss=nan\n",
    "ds_guard: restart 1 of 3\n",
]


def everything_in(chunks):
    saved = []
    log = LogReader(saved.append)
    for chunk in chunks:
        log.feed(chunk)
    log.finish()
    progress, tracebacks = log.progress, log.tracebacks
    held = (progress.phase, progress.first_step, tracebacks.errors, tracebacks.dumps, log.launchers.exits)
    return status_of(log, 3).as_json(), held, saved


@given(st.lists(st.sampled_from(PIECES).map(str.encode) | st.binary(max_size=3), max_size=40), st.randoms())
def test_any_split_of_the_bytes_gives_the_same_result(pieces, chance):
    data = b"".join(pieces)
    cuts = sorted(chance.choices(range(len(data) + 1), k=chance.choice([1, 10, 100])))
    chunks = [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
    assert everything_in(chunks) == everything_in([data])


def test_a_line_that_is_too_long_is_cut_alike_in_any_split():
    data = b"step 1 loss nan " + b"1 " * 2**18 + b"\nstep 2 loss nan\n"
    assert parse(data, piece=50_000).as_json() == parse(data).as_json()
    assert parse(data).nonfinite_events == 2


@given(st.integers(0, 2**32))
def test_counts_are_exact_whichever_ranks_print_and_in_whatever_bursts(seed):
    chance = random.Random(seed)
    bad = {step: chance.sample(range(3), chance.randint(1, 3)) for step in chance.sample(range(1, 61), 20)}
    waiting, lines = {rank: list(range(1, 61)) for rank in range(3)}, []
    while any(waiting.values()):
        rank, burst = chance.randrange(3), chance.randint(1, 20)
        for step in waiting[rank][:burst]:
            lines.append(f"[rank{rank}]: step {step} loss {'nan' if rank in bad.get(step, ()) else 1.5}\n")
        del waiting[rank][:burst]
    assert parse("".join(lines)).nonfinite_events == len(bad)


@pytest.mark.parametrize(
    "text",
    [
        lambda number: f"[rank{number}]: Traceback (most recent call last):\n",
        lambda number: f"OSError: cannot read image {number}\n",
        lambda number: f'  File "{number}.py", line 1\n',
        lambda number: "no line break " * 20,
    ],
)
def test_memory_stops_growing(text):
    log, sizes = LogReader(), []
    tracemalloc.start()
    try:
        for start in (0, 2000, 4000):
            log.feed("".join(map(text, range(start, start + 2000))).encode())
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 50_000


def test_a_plain_log_gives_its_tracebacks_and_exits():
    log = read(
        traceback("OSError: the job went on")
        + "step 1 loss 2\n"
        + traceback("\x1b[35mmy.errors.Oops\x1b[0m: first\nsecond", ("data.py", "load"), label="b: [rank9]: ")
        + "b: [ERROR] [launch.py:325:sigkill_handler] ['python', '--key', 'x'] exits with return code = -9\n"
    )
    (error,), (report,) = log.last_errors(), log.last_exits()
    (raised,) = error.chain
    assert (error.rank, error.is_fatal) == (9, True)
    assert (raised.module, raised.name, raised.lines) == ("my.errors", "Oops", ["first", "second"])
    assert raised.frames[-1] == ("data.py", "7", "load")
    assert (report.process, report.code, report.words) == (
        Process(host="b"),
        -9,
        "exits with return code = -9",
    )
    assert len(log.tracebacks.errors) == 2


def test_a_last_line_without_a_break_is_read_when_the_output_ends():
    log = read(traceback("KeyError: 3").rstrip())
    assert not log.last_errors()
    log.finish()
    assert log.last_errors()[0].chain[0].name == "KeyError"


def test_errors_that_python_survives_are_not_kept():
    script = """
import atexit, logging, threading
def fail(*_):
    try: 1 / 0
    finally: raise KeyError(3)
thread = threading.Thread(target=fail); thread.start(); thread.join()
type("Doomed", (), {"__del__": fail})()
logging.warning("%d", "no number")
atexit.register(fail)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True).stderr
    assert printed.count(b"Traceback") >= 4
    assert not read(printed).tracebacks.errors
    assert len(read(printed + traceback("KeyError: 4").encode()).tracebacks.errors) == 1


@pytest.mark.parametrize(
    ("after", "has_gone_on"),
    [
        ("step 4 loss 1\n", True),
        ("{'loss': 1}\n", True),
        (bar(4, 9) + bar(5, 9), True),
        (bar(4, 9) + "\n{'loss': 1}\n", True),
        (bar(5, 9) + "\n", False),  # tqdm's last redraw
        ("step 3 loss 1\n", False),  # another rank's view of the last step
        ("{'eval_loss': 1}\ndone\n", False),
    ],
)
def test_what_shows_that_the_job_went_on(after, has_gone_on):
    assert bool(read("step 3 loss 1\n" + traceback("KeyError: 3") + after).last_errors()) != has_gone_on


def test_streams_keep_their_own_lines_and_their_own_order():
    log, text = LogReader(), traceback("KeyError: 3").encode()
    log.feed(b"step 1 loss na", stream=1)
    log.feed(text[:50], stream=2)
    log.feed(b"n\n", stream=1)
    log.feed(text[50:], stream=2)
    log.feed(b"step 2 loss 1\n", stream=1)
    assert (log.tally.events, len(log.last_errors())) == (1, 1)
    log.feed(b"step 3 loss 1\n", stream=2)
    assert not log.last_errors()


def test_every_save_is_passed_on():
    saved = []
    lines = [f"Saving model checkpoint to out/checkpoint-{step}\n" for step in range(30)]
    lines.append("[Rank 0] Saving model checkpoint: saves/global_step3/mp_rank_00_model_states.pt\n")
    LogReader(saved.append).feed("".join(lines).encode())
    assert saved == [*(Path(f"out/checkpoint-{step}") for step in range(30)), Path("saves/global_step3")]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("step 21 loss 1\nstep 22 loss 1\n", 21),
        ("step 0 loss 1\nstep 10 loss 1\n", 0),
        (bar(0, 90) + bar(1, 90) + bar(2, 90), 0),
        (bar(0, 90) + bar(21, 90) + bar(22, 90), 21),
        (bar(20, 90) + bar(21, 90), 20),
        (bar(0, 90), None),
        (bar(2, 4, "Loading checkpoint shards: ") + bar(0, 90) + bar(21, 90), 21),
        (bar(0, 7) + bar(1, 7) + bar(7, 7) + bar(0, 90) + bar(21, 90), 21),
        (bar(1, 7) + bar(7, 7) + "\nstep 21 loss 1\n", 21),
        (bar(7, 7) + "\n{'loss': 1}\n" + bar(3, 90) + "\n{'loss': 1}\n", 7),
        ("{'loss': 1}\n{'loss': 2}\n", None),
        ("Resuming from global step 20\n", None),
    ],
)
def test_the_first_step(text, first):
    assert read(text).progress.first_step == first


WORDS = ["".join(random.Random(seed).choices("abcdefgh", k=6)) for seed in range(40)]


@pytest.mark.parametrize(
    ("line", "is_work"),
    [
        (lambda n: f"Uploading: {n} of 40 MB", True),
        (
            lambda n: (
                f"model-0000{n // 10}.bin: {n % 10 * 11}%|## | {n % 10 * 11}M/99M [00:{n:02}<00:10, 2MB/s]"
            ),
            True,
        ),
        (lambda n: f"10:00:{n:02} copied part {n}/40", True),
        (lambda n: f"uploaded {WORDS[n]}.bin", True),
        (lambda n: "still here", False),
        (lambda n: f"2026/01/05 10:00:{n:02} heartbeat {n}, id {n * 7919:x}0", False),
        (lambda n: f"waiting for the server ({n}/100)", False),
        (lambda n: f"retry {n} of 100", False),
        (lambda n: f"GPU use {n * 37 % 80}%", False),
        (lambda n: "Uploading: 7 of 40 MB", False),
        (lambda n: WORDS[n % 5], False),
    ],
)
def test_output_that_shows_work(line, is_work):
    novelty, looks = Novelty(), []
    for number in range(40):
        novelty.add([line(number)])
        looks.append(novelty.shows_work())
    assert any(looks[30:]) == is_work


def test_one_burst_of_new_lines_is_no_work():
    novelty = Novelty()
    novelty.add(WORDS)
    assert not novelty.shows_work()
