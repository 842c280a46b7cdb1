"""The summary, as the monitor, the report, the manifest and the supervisor tell it."""

import contextlib
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ds_guard.events.models import CheckpointEvent, NoticeEvent, ProgressEvent, RestartEvent, StopEvent
from ds_guard.events.writer import EventWriter
from ds_guard.ops.supervisor.history import History
from tests.support.accounts import STALL_TIMEOUT, agreed_account, monitor_status
from tests.support.records import incident, record, start

FROZEN, TRAINED = (
    start(config={"role": "frozen"}),
    start(engine=1, total_steps=50, config={"role": "trained"}),
)
CRASH = RestartEvent(step=9, cause="crash")


def progress(step, skipped=0, **fields):
    return ProgressEvent(step=step, skipped_steps=skipped, **fields)


def loaded(step):
    return CheckpointEvent(step=step, action="loaded", directory="/saves")


def retried(*events):
    return [event.model_copy(update={"attempt": 1}) for event in events]


RUNS = {
    "a frozen engine comes first": ([FROZEN, TRAINED, progress(7, engine=1)], (7, 50, 0, 0)),
    "the first engine steps less often": (
        [start(total_steps=5), TRAINED, progress(20, engine=1), progress(2)],
        (20, 50, 0, 0),
    ),
    "the first of equals": (
        [start(total_steps=5), TRAINED, progress(3, engine=1), progress(3)],
        (3, 5, 0, 0),
    ),
    "a restart has not yet stepped": (
        [FROZEN, TRAINED, progress(9, engine=1), CRASH, *retried(FROZEN, TRAINED)],
        (0, 50, 0, 1),
    ),
    "a second stage": (
        [
            start(total_steps=90),
            progress(90),
            StopEvent(step=90, reason="finished"),
            TRAINED,
            progress(1, engine=1),
        ],
        (1, 50, 0, 0),
    ),
    "an engine that only evaluates": (
        [start(total_steps=90), progress(90), StopEvent(step=90, reason="finished"), TRAINED],
        (90, 90, 0, 0),
    ),
    "progress comes before its step's incident": ([start(), progress(1, 1), incident(1)], (1, None, 1, 0)),
    "the guard raises": (
        [start(), incident(1), incident(2, action="raised"), progress(2, 2)],
        (2, None, 2, 0),
    ),
    "a restart rolls skips back": (
        [
            start(),
            incident(2),
            incident(8),
            progress(9, 2),
            CRASH,
            *retried(start(), loaded(5), progress(6, 1)),
        ],
        (6, None, 2, 1),
    ),
    "the checkpoint's skips are another run's": (
        [start(), loaded(100), incident(101), progress(101, 8), progress(110, 8)],
        (110, None, 1, 0),
    ),
    "a command without the guard": ([progress(9, 3), CRASH, *retried(progress(7, 1))], (7, None, 4, 1)),
    "torchrun restarts": ([start(), incident(4), *retried(start(), incident(2))], (2, None, 2, 1)),
}


@pytest.mark.parametrize("name", RUNS)
def test_all_readers_agree(tmp_path, name):
    events, expected = RUNS[name]
    assert agreed_account(record(tmp_path, *events)) == expected


def test_a_second_stage_is_not_ended_by_the_first(tmp_path):
    assert monitor_status(record(tmp_path, *RUNS["a second stage"][0])).state == "running"


STEPS, ENGINES = st.integers(1, 30), st.integers(0, 5)
EVENTS = st.one_of(
    st.builds(
        lambda engine, total: start(engine=engine, total_steps=total, config={"n": engine}), ENGINES, STEPS
    ),
    st.builds(progress, STEPS, st.integers(0, 4), engine=ENGINES, attempt=st.integers(0, 2)),
    st.builds(incident, STEPS, action=st.sampled_from(["skipped", "raised", "applied"])),
    st.builds(loaded, STEPS),
    st.builds(StopEvent, engine=ENGINES, reason=st.sampled_from(["finished", "nonfinite", "error"])),
    st.just(CRASH),
)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(EVENTS, max_size=12))
def test_they_agree_on_any_events(tmp_path, events):
    agreed_account(record(tmp_path, *events, progress(1)))


def test_the_supervisor_follows_the_trained_engine_and_forgets_an_earlier_stop(tmp_path):
    record(tmp_path, FROZEN, TRAINED, progress(9, engine=1), StopEvent(engine=1, step=9, reason="nonfinite"))
    with contextlib.closing(History(tmp_path)) as history:
        history.begin_attempt()
        assert (history.config, history.attempt_step, history.attempt_stop) == ({"role": "trained"}, 0, None)
        stops = [StopEvent(engine=1, step=4, reason=reason) for reason in ("nonfinite", "error")]
        for event in retried(FROZEN, TRAINED, progress(4, engine=1), StopEvent(reason="error"), *stops):
            EventWriter(tmp_path).write(event)
        assert history.catch_up()
        assert (history.attempt_step, history.attempt_stop.reason) == (4, "nonfinite")


def test_a_hang_is_shown_until_the_run_gets_on_and_is_no_sign_of_life(tmp_path):
    then = time.time() - 2 * STALL_TIMEOUT
    hang = NoticeEvent(topic="hang", message="rank 1 did not arrive\nits stack")
    events = [start(time=then), progress(10, time=then), hang]
    status = monitor_status(record(tmp_path, *events))
    assert (status.state, status.message) == ("stalled", hang.message)
    last_words = [progress(13, time=then + 1), StopEvent(reason="error", message="timed out")]
    assert monitor_status(record(tmp_path, *events, *last_words)).message == hang.message
    status = monitor_status(record(tmp_path, *events, progress(20, time=hang.time + 1)))
    assert (status.state, status.message) == ("running", None)


def test_a_slow_rank_is_shown_until_new_processes_take_over(tmp_path):
    events = [start(), NoticeEvent(topic="slow-rank", message="rank 3 is slower"), progress(20)]
    status = monitor_status(record(tmp_path, *events))
    assert (status.state, status.message) == ("running", "rank 3 is slower")
    assert monitor_status(record(tmp_path, *events, *retried(start()))).message is None


def test_a_stop_for_nan_names_the_rank_and_a_later_crash_does_not(tmp_path):
    events = [start(), incident(4, action="raised", ranks=[1])]
    gave_up = StopEvent(step=4, reason="gave-up", source="supervisor", message="2 bad steps\nadvice")
    status = monitor_status(record(tmp_path, *events, gave_up))
    assert status.message == "2 bad steps (NaN or inf on rank 1)\nadvice"
    assert monitor_status(record(tmp_path, *events, *retried(start(), gave_up))).message == gave_up.message


def test_a_rank_that_finishes_early_does_not_hide_the_hang_of_the_others(tmp_path):
    finish = StopEvent(step=4, reason="finished")
    hang = NoticeEvent(step=4, topic="hang", message="rank 0 has left training")
    status = monitor_status(record(tmp_path, start(), progress(4), finish, hang))
    assert status.explanation() == ["warning   rank 0 has left training"]
    status = monitor_status(record(tmp_path, start(), progress(4), hang, finish))
    assert (status.state, status.message) == ("finished", None)
