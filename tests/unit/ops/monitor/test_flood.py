"""Logs with too many bad lines to parse give the status that parsing all of them gives."""

import contextlib
import random
from collections import Counter
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_guard.logs.parser import LogParser
from ds_guard.logs.shapes import Shapes
from ds_guard.ops.monitor.text_log import TextLog
from tests.support.logs import bar, parse

STEPS = 12_000
OVERFLOW = "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 4, reducing to 2\n"


def trainer(step, is_bad):
    loss = "nan" if is_bad else 1 + step % 97 / 100
    metrics = f"{{'loss': {loss}, 'learning_rate': {1 / step:.3g}, 'epoch': {step / 1e4}}}"
    return f"{bar(step, STEPS + 1)}\r{metrics}\n"


def in_bursts(step, _):
    """Each rank's output arrives 100 steps at a time."""
    steps = range(step - 99, step + 1) if step % 100 == 0 else ()
    return "".join(f"[rank{rank}]: step {one} loss nan\n" for rank in range(3) for one in steps)


LOGS = {
    "every step": lambda step, _: trainer(step, True),
    "from the middle": lambda step, _: trainer(step, step > 3000),
    "at random": lambda step, chance: trainer(step, chance.random() < 0.5),
    "with one healthy step": lambda step, _: trainer(step, step != 9000),
    "and then healthy": lambda step, _: trainer(step, step < 9000),
    "with skips": lambda step, _: OVERFLOW + trainer(step, True),
    "with the guard's reports": lambda step, _: (
        f"ds_guard: step {step} skipped: x\n  hint  loss=nan\n" + trainer(step, True)
    ),
    "with evaluations": lambda step, _: trainer(step, True) + "{'eval_loss': nan}\n" * (step % 1000 == 500),
    "with copies": lambda step, _: f"step {step} loss nan grad_norm nan\n" * 3,
    "on one rank": lambda step, _: f"rank 0 step {step} loss 1.5\nrank 1 step {step} loss nan\n",
    "in bursts": in_bursts,
    "with a new word on each line": lambda step, chance: (
        f"id {chance.getrandbits(64):x} step {step} loss nan\n"
    ),
    "with numbers of many widths": lambda step, chance: (
        f"step {step} loss {'nan' if step % 3 else 1.5} {[chance.gauss(0, 10) for _ in range(6)]}\n"
    ),
    "with a sample's text": lambda step, chance: (
        f"step {step} loss {'inf' if step > 2000 else 1.5} {''.join(chance.choices('abc ', k=40))}\n"
    ),
    "of another metric": lambda step, _: f"step {step} loss 1.5 perplexity inf val_error: 0.5 lr 0.001\n",
}


@pytest.mark.parametrize("name", LOGS)
def test_a_flood_is_counted_without_being_parsed(name, tmp_path, monkeypatch):
    chance = random.Random(0)
    data = "".join(LOGS[name](step, chance) for step in range(1, STEPS + 1)).encode()
    (tmp_path / "log").write_bytes(data)
    fields = {"state", "step", "nonfinite_events", "consecutive_nonfinite", "skipped_steps", "loss_scale"}
    expected = parse(data, piece=4096).model_dump(include=fields)

    if name == "in bursts":  # the parsed end of the log begins among steps that were only counted
        for field in ("nonfinite_events", "consecutive_nonfinite"):
            expected[field] = pytest.approx(expected[field], abs=100)

    parsed, add_line = [], LogParser.add_line
    monkeypatch.setattr(LogParser, "add_line", lambda self, line: (parsed.append(line), add_line(self, line)))
    monkeypatch.setattr("ds_guard.events.tail.CHUNK_BYTES", 300_007)
    with contextlib.closing(TextLog(tmp_path / "log")) as log:
        assert log.status(stall_timeout=0).model_dump(include=fields) == expected
    assert len(parsed) < 0.6 * len(data.splitlines())


LINES = st.sampled_from(["", "step {} loss nan", "step 1 loss {} {}", "loss: inf text {}", "x" * 700])


@given(st.lists(LINES, min_size=1, max_size=4), st.integers(1, 900), st.randoms(use_true_random=True))
def test_shapes_count_and_find_every_line(templates, length, chance):
    numbers = ["7" * width for width in range(1, chance.choice([2, 3, 30]))]
    lines = [chance.choice(templates).format(*chance.choices(numbers, k=2)).encode() for _ in range(length)]
    shapes = Shapes(b"\n".join([*lines, b""]))
    starts = accumulate((len(line) + 1 for line in lines), initial=0)
    shape_at = {start: shapes.shape_of(line) for line, start in zip(lines, starts, strict=False) if line}
    assert {shape: n for shape, n in shapes.counts.items() if shape} == Counter(shape_at.values())
    wanted = {shape for shape in sorted(set(shape_at.values())) if chance.random() < 0.5}
    places = [start for start, shape in shape_at.items() if shape in wanted]
    assert (sorted(shapes.places(wanted)), shapes.last_of(wanted)) == (places, max(places, default=-1))
