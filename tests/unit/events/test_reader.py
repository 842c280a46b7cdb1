import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_guard.errors import UsageError
from ds_guard.events.models import EVENTS_FILE, ProgressEvent
from ds_guard.events.reader import EventFollower, read_events
from ds_guard.events.writer import EventWriter


def line(step):
    return ProgressEvent(step=step).model_dump_json().encode() + b"\n"


def steps(events):
    return [event.step for event in events]


def test_nonfinite_values_survive_the_round_trip(tmp_path):
    EventWriter(tmp_path).write(ProgressEvent(step=1, loss=math.nan, grad_norm=-math.inf))
    (event,) = read_events(tmp_path)
    assert math.isnan(event.loss)
    assert event.grad_norm == -math.inf


def test_damaged_and_unknown_lines_are_passed_over(tmp_path):
    damage = [b"\xff\x00", b"[1]", b'{"version": 1, "type": "later"}', b"[" * 100_000, line(7)[:30]]
    (tmp_path / EVENTS_FILE).write_bytes(line(1) + b"\n".join(damage) + b"\n\n" + line(2) + line(3)[:-9])
    follower = EventFollower(tmp_path)
    assert steps(follower.poll()) == [1, 2]
    assert follower.unreadable_lines == len(damage)


@pytest.mark.parametrize("kind", ["progress", "later"])
def test_a_newer_format_is_refused(tmp_path, kind):
    (tmp_path / EVENTS_FILE).write_text(f'{{"version": 2, "type": "{kind}"}}\n')
    with pytest.raises(UsageError, match=r"version 2.*upgrade"):
        list(read_events(tmp_path))


def test_a_directory_without_events_is_refused_at_the_call(tmp_path):
    with pytest.raises(UsageError, match="not a run directory"):
        read_events(tmp_path)


@given(st.lists(st.integers(1, 400), max_size=12))
def test_following_yields_each_event_once_however_it_arrives(tmp_path_factory, sizes):
    run_dir = tmp_path_factory.mktemp("run")
    unwritten = b"".join(line(step) for step in range(6))
    follower = EventFollower(run_dir)
    seen = steps(follower.poll())
    for size in [*sizes, len(unwritten)]:
        with open(run_dir / EVENTS_FILE, "ab") as file:
            file.write(unwritten[:size])
        unwritten = unwritten[size:]
        seen += steps(follower.poll())
    follower.close()
    assert seen == list(range(6))


def test_following_across_rotation_and_rewriting(tmp_path):
    path = tmp_path / EVENTS_FILE
    follower = EventFollower(tmp_path)
    path.write_bytes(line(1))
    assert steps(follower.poll()) == [1]
    path.write_bytes(line(2) + line(3))
    assert steps(follower.poll()) == [2, 3]
    with open(path, "ab") as file:
        file.write(line(4) + b'{"half')
    path.rename(tmp_path / "old")
    path.write_bytes(line(5))
    assert steps(follower.poll()) == [4, 5]
