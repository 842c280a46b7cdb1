"""Diagnoses of more ranks, nodes and groups than the tests can start, and the files that they come from."""

import os
import resource
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_guard.liveness.hangs import diagnose, name_ranks
from ds_guard.liveness.heartbeats import (
    Collective,
    Departure,
    Group,
    Heartbeat,
    HeartbeatFile,
    HeartbeatReader,
    ModuleCalls,
    Silence,
    heartbeat_file,
)
from ds_guard.liveness.silence import SilentRank
from ds_guard.liveness.stacks import frames_of, place_of, shows_slow_work, stack_of


def beat(rank, **fields):
    return Heartbeat(
        **{"rank": rank, "host": "node", "pid": 1, "phase": "training", "is_overdue": True} | fields
    )


def waiting(number, name="all_reduce", size=2, values=1):
    pending = Collective(number=number, name=name, values=values)
    return Group(size=size, issued=number, recent=[pending], pending=pending)


def done(number, size=2):
    return Group(size=size, issued=number, recent=[Collective(number=number, name="all_reduce", values=1)])


def by_rank(*beats):
    return {one.rank: one for one in beats}


def test_a_rank_that_is_awaited_but_waits_itself_is_not_blamed():
    diagnosis = diagnose(
        by_rank(
            beat(0, groups={"data-a": waiting(7), "tensor-a": done(40)}),
            beat(1, groups={"data-b": waiting(7), "tensor-a": done(40)}),
            beat(2, groups={"data-a": done(6), "tensor-b": waiting(33, "all_gather")}),
            beat(3, groups={"data-b": done(6), "tensor-b": done(32)}),
        )
    )
    assert diagnosis.rank == 3
    assert (
        diagnosis.cause
        == "rank 3 has not arrived; rank 1 waits in all_reduce #7; rank 2 waits in all_gather #33"
    )


def test_one_rank_of_a_thousand_with_another_collective():
    beats = [
        beat(rank, groups={"0": waiting(9, size=1000, values=1 + (rank == 617))}) for rank in range(1000)
    ]
    diagnosis = diagnose(by_rank(*beats))
    assert (diagnosis.kind, diagnosis.rank) == ("stuck", 617)
    assert diagnosis.cause == (
        "the ranks differ in collective #9: "
        "rank 617 called all_reduce of size 2, ranks 0-616, 618-999 called all_reduce of size 1"
    )


def test_a_collective_that_all_have_called_blames_no_rank():
    diagnosis = diagnose(
        by_rank(*(beat(n, groups={"0": waiting(9, "all_to_all", values=n)}) for n in (0, 1)))
    )
    assert (diagnosis.kind, diagnosis.rank) == ("unclear", None)
    assert diagnosis.cause == "ranks 0-1 have all called all_to_all #9, and it does not finish"


def test_nodes_that_share_no_run_directory():
    diagnosis = diagnose(by_rank(*(beat(n, world_size=4, groups={"0": waiting(9, size=4)}) for n in (0, 1))))
    assert diagnosis.cause == "ranks 2-3 write no heartbeat here; ranks 0-1 wait in all_reduce #9"


def test_a_silent_rank_on_another_node_is_explained_by_its_neighbour():
    silence = Silence(rank=2, stack='  File "/job/data.py", line 8 in tokenize\n')
    beats = by_rank(beat(0), beat(2, is_overdue=False), beat(3, silent_neighbours=[silence]))
    assert diagnose(beats, {2}).cause == "rank 2 holds the GIL (in tokenize, data.py:8)"
    assert diagnose(by_rank(beats[0], beats[2]), {2}).cause.startswith("rank 2 does not answer")


def test_a_rank_whose_launch_blocks_with_the_gil_is_not_blamed_for_a_late_one():
    engine = '  File "/env/deepspeed/runtime/engine.py", line 9 in backward\n'
    loader = '  File "/job/data.py", line 8, in load\n'
    neighbour = {"silent_neighbours": [Silence(rank=0, stack=engine)]}
    for stack, blamed in [(loader, 1), (engine, 0)]:
        beats = by_rank(beat(0, is_overdue=False), beat(1, stack=stack, **neighbour))
        assert diagnose(beats, {0}).rank == blamed


def test_a_collective_that_is_queued_behind_another_is_not_blamed_on_the_network():
    queued = waiting(9)
    queued.pending.called_at = 2
    diagnosis = diagnose(
        by_rank(beat(0, groups={"0": queued, "1": done(4)}), beat(1, groups={"0": queued, "1": waiting(5)}))
    )
    assert (diagnosis.kind, diagnosis.cause) == (
        "stuck",
        "the ranks wait for each other: "
        "rank 1 in all_reduce #5 of group 1, rank 0 in all_reduce #9 of group 0",
    )


@pytest.mark.parametrize(("pass_id", "blamed_module"), [((6, 0), True), ((4, 0), False)])
def test_a_departure_counts_only_against_ranks_that_have_passed_it(pass_id, blamed_module):
    departure = Departure(pass_id=(5, 0), place=900, expected="moe.1", called="moe.2")
    follower = ModuleCalls(pass_id=pass_id, names=["embed"], follows_recorded_order=True)
    diagnosis = diagnose(
        by_rank(
            beat(0, modules=follower, groups={"0": done(8)}),
            beat(
                1,
                modules=ModuleCalls(pass_id=(5, 0), names=[], departure=departure),
                groups={"0": waiting(9)},
            ),
        )
    )
    assert ("parted at module moe.1" in diagnosis.cause) == blamed_module
    assert (diagnosis.kind, diagnosis.rank) == ("late", int(blamed_module))


SMALL, NAMES = st.integers(0, 3), st.sampled_from(["a", "b", "{0}"])
COLLECTIVES = st.builds(Collective, number=SMALL, name=NAMES, values=SMALL, is_p2p=st.booleans())
GROUPS = st.builds(
    Group, size=SMALL, issued=SMALL, recent=st.lists(COLLECTIVES, max_size=2), pending=st.none() | COLLECTIVES
)
PASSES = st.tuples(st.integers(0, 1), st.just(0))
MODULES = st.builds(
    ModuleCalls,
    pass_id=PASSES,
    first=SMALL,
    names=st.lists(NAMES, max_size=4),
    follows_recorded_order=st.booleans(),
    departure=st.none() | st.builds(Departure, pass_id=PASSES, place=SMALL, expected=NAMES, called=NAMES),
)
STACKS = st.none() | st.sampled_from(["/job/a", "/torch/autograd/graph"]).map(
    '  File "{}.py", line 1 in f\n'.format
)
BEATS = st.builds(
    beat,
    SMALL,
    world_size=SMALL,
    step=SMALL,
    is_closed=st.booleans(),
    is_overdue=st.booleans(),
    phase=st.sampled_from(["training", "saving"]),
    stack=STACKS,
    groups=st.dictionaries(NAMES, GROUPS, max_size=2),
    modules=st.none() | MODULES,
    silent_neighbours=st.lists(
        st.builds(Silence, rank=SMALL, is_stopped=st.booleans(), stack=STACKS), max_size=1
    ),
)


@given(st.lists(BEATS, min_size=1, max_size=4), st.sets(SMALL))
def test_any_heartbeats_get_a_diagnosis_of_one_line(beats, silent):
    beats = by_rank(*beats)
    diagnosis = diagnose(beats, silent & beats.keys())
    assert "rank" in diagnosis.cause and "\n" not in diagnosis.cause
    assert diagnosis.shown_ranks and beats.keys() >= {*diagnosis.shown_ranks, diagnosis.rank} - {None}


@given(st.sets(st.integers(0, 14), min_size=1))
def test_a_list_of_ranks_reads_back(ranks):
    ranges = [part.split("-") for part in name_ranks(ranks).partition(" ")[2].split(", ")]
    assert {rank for ends in ranges for rank in range(int(ends[0]), int(ends[-1]) + 1)} == ranks


WORDS = st.text(st.characters(exclude_characters='\n"', exclude_categories=["Cs"]), min_size=1, max_size=8)


@given(st.lists(st.tuples(WORDS, st.integers(0, 999).map(str), WORDS), max_size=4))
def test_a_dump_reads_back_oldest_call_first(frames):
    lines = "".join(f'  File "{path}", line {line} in {function}\n' for path, line, function in frames)
    other = 'Thread 0x000000000000001f (most recent call first):\n  File "other.py", line 1 in run\n\n'
    dump = f"{other}Current thread 0x000000000000000f (most recent call first):\n{lines}\n{other}"
    assert frames_of(stack_of(15, dump)) == frames[::-1]


def test_the_place_is_the_scripts_and_compiled_code_is_no_compilation():
    frames = [
        ("/job/train.py", "train_and_evaluate"),
        ("/env/lib/python3.11/site-packages/torch/_dynamo/eval_frame.py", "_fn"),
        ("/job/model.py", "predict_noise"),
        ("/usr/lib/python3.11/queue.py", "get"),
    ]
    stack = "".join(f'  File "{path}", line 3, in {function}\n    code\n' for path, function in frames)
    assert place_of(stack) == " (in predict_noise, model.py:3)"
    assert not shows_slow_work(stack)


def test_a_heartbeat_that_finds_no_room_is_written_without_its_details(tmp_path):
    file, reader = HeartbeatFile(tmp_path, 0), HeartbeatReader(tmp_path, 1)
    file.write(beat(0, step=1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (heartbeat_file(tmp_path, 0).stat().st_size, limits[1]))
    try:
        for step, stack, kept in [(2, "long" * 1000, True), (3, "long" * 100_000, False), (4, "short", True)]:
            file.write(beat(0, step=step, stack=stack))
            reader.read_all()
            assert (reader.beats[0].step, reader.beats[0].stack) == (step, stack if kept else None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_process_that_only_has_a_ranks_pid_gets_no_signal(tmp_path):
    (tmp_path / "rank-0.stack").touch()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        SilentRank(beat(0, host=socket.gethostname(), pid=stranger.pid), tmp_path).ask_for_stack()
        stranger.communicate(os.linesep.encode())
    assert stranger.returncode == 0
