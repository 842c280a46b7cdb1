"""Pauses that are no hang, ranks that are slow, and what the watching leaves as it was."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ds_guard.liveness.heartbeats import HeartbeatReader
from tests.support.hanging import notices, wait_until
from tests.support.training import (
    Net,
    assert_same_state,
    captured_log,
    make_batch,
    make_config,
    make_engine,
    train_step,
    training_state,
)

HANG_SECONDS = 1.5


@contextlib.contextmanager
def watched(run_dir, config, model=Net, seconds=HANG_SECONDS):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_GUARD_HANG_SECONDS", str(seconds))
        engine = make_engine(config, model, run_dir=run_dir)
    try:
        yield engine
    finally:
        engine.destroy()


def beat_of(run_dir, rank):
    reader = HeartbeatReader(run_dir / "heartbeats", 1)
    wait_until(lambda: reader.read([rank]) or rank in reader.beats)
    return reader.beats[rank]


def outlast_the_patience(run_dir, work=lambda: None):
    """Until the waiting rank has been overdue for twice as many pulses as a report takes."""
    pulses = set()
    while len(pulses) < 8:
        work()
        if (beat := beat_of(run_dir, 1)).is_overdue:
            pulses.add(beat.pulse)
        time.sleep(0.02)


class SlowToSave:
    def __init__(self, run_dir):
        self._run_dir = run_dir

    def __reduce__(self):
        if dist.get_rank() == 0:
            outlast_the_patience(self._run_dir)
        return int, ()


def in_eval_mode(engine, run_dir):
    engine.eval()
    outlast_the_patience(run_dir)
    engine.train()


def evaluate_a_copy(engine, run_dir):
    outlast_the_patience(run_dir)


def compiling(engine, run_dir):
    def backend(graph, _inputs):
        outlast_the_patience(run_dir)
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))


def busy_with_other_work(engine, run_dir):
    """In another function at each of its own pulses."""

    def until_next_pulse():
        pulse = beat_of(run_dir, 0).pulse
        wait_until(lambda: beat_of(run_dir, 0).pulse != pulse)

    def descend(depth):
        return descend(depth - 1) if depth else until_next_pulse()

    outlast_the_patience(run_dir, lambda: descend(beat_of(run_dir, 0).pulse % 5))


def save_with_the_gil(engine, run_dir):
    """As safetensors does. It ends some time after the other rank has taken this one's stack."""
    heard = f"grep -q save_with_the_gil {run_dir}/heartbeats/rank-1.json"
    ctypes.PyDLL(None).system(f"timeout 90 sh -c 'until {heard}; do sleep 0.1; done' && sleep 1".encode())
    assert "save_with_the_gil" in (run_dir / "heartbeats/rank-0.stack").read_text()


def idle(engine, run_dir):
    wait_until(lambda: notices(run_dir, "hang"))


def pause_in_each_way(run_dir):
    reported = {}
    with watched(run_dir, make_config()) as engine, captured_log() as log:
        for seed in range(4):
            train_step(engine, seed)
        engine.save_checkpoint(str(run_dir / "saved"), client_state={"slow": SlowToSave(run_dir)})
        for pause in (
            in_eval_mode,
            evaluate_a_copy,
            compiling,
            busy_with_other_work,
            save_with_the_gil,
            idle,
        ):
            train_step(engine, 0)
            # The last pause must be over in the heartbeats too.
            wait_until(lambda: not beat_of(run_dir, 1).is_overdue or dist.get_rank() == 1)
            if dist.get_rank() == 0:
                pause(engine, run_dir)
            train_step(engine, 1)
            reported[pause.__name__] = len(notices(run_dir, "hang"))
        wait_until(lambda: dist.get_rank() or any("the run went on" in line for line in log))
    return reported


def test_slow_work_raises_no_alarm_where_idling_does(two_ranks, tmp_path):
    reported = two_ranks.run(pause_in_each_way, tmp_path, timeout=300)[0]
    assert reported.pop("idle") == 1
    assert set(reported.values()) == {0}, notices(tmp_path, "hang")[0].message


def evaluate_for_very_long(run_dir):
    with watched(run_dir, make_config(), seconds=0.3) as engine, captured_log() as log:
        engine.eval()
        if dist.get_rank() == 0:
            wait_until(lambda: log)
        engine.train()
        dist.all_reduce(values := torch.ones(1, device=engine.device))
        values.item()
    return log


def test_a_very_long_wait_for_slow_work_is_only_logged(two_ranks, tmp_path):
    line = two_ranks.run(evaluate_for_very_long, tmp_path)[0][0]
    assert line.startswith("ds_guard: work outside the training step has taken ")
    assert "rank 0 has not arrived" in line
    assert not notices(tmp_path, "hang")


class Throttled(Net):
    seconds = 0

    def forward(self, x):
        hidden = self.first(x)
        time.sleep(self.seconds)
        return self.last(self.middle(hidden))


def train_until_compared(run_dir, stage, accumulation, slow_part):
    """Rank 1 is slow. Without a slow part, the ranks take turns."""

    @contextlib.contextmanager
    def loading():
        is_slow = dist.get_rank() == (1 if slow_part else engine.global_steps % 2)
        time.sleep(0.05 * (is_slow and slow_part != "model"))
        yield

    with watched(
        run_dir, make_config(stage=stage, accumulation=accumulation), Throttled, seconds=2
    ) as engine:
        engine.module.seconds = 0.1 * (slow_part == "model" and dist.get_rank() == 1)
        is_done, pulses_with_pace = torch.zeros(1, device=engine.device), set()
        while not is_done:
            for seed in range(accumulation):
                with loading():
                    batch = make_batch(engine, seed)
                engine.backward(engine(batch).mean())
                engine.step()
            if dist.get_rank() == 0:
                if beat_of(run_dir, 1).pace and (beat := beat_of(run_dir, 0)).pace:
                    pulses_with_pace.add(beat.pulse)
                is_done += bool(notices(run_dir, "slow-rank")) or len(pulses_with_pace) > (
                    40 if slow_part else 6
                )
            dist.broadcast(is_done, 0)


@pytest.mark.parametrize(
    ("stage", "accumulation", "slow_part", "advice"),
    [
        (2, 2, "data", "between passes; check its data loading"),
        (0, 1, "model", "in its passes; check its device"),
        (3, 1, "model", "in its passes; check its device"),
    ],
)
def test_a_steadily_slower_rank_is_named(two_ranks, tmp_path, stage, accumulation, slow_part, advice):
    two_ranks.run(train_until_compared, tmp_path, stage, accumulation, slow_part, timeout=300)
    (notice,) = notices(tmp_path, "slow-rank")
    assert notice.ranks == [1]
    assert notice.message.startswith("rank 1 is steadily slower than its peers: ")
    assert advice in notice.message


def test_ranks_that_are_slow_in_turn_are_not_named(two_ranks, tmp_path):
    two_ranks.run(train_until_compared, tmp_path, 0, 1, None, timeout=300)
    assert not notices(tmp_path, "slow-rank")


class Branching(Net):
    takes_middle = True

    def forward(self, x):
        hidden = self.first(x)
        return self.last(self.middle(hidden) if self.takes_middle else hidden)


def train_with_and_without_watching(run_dir):
    results = []
    for seconds in (0, 0.5):
        with watched(run_dir, make_config(stage=3), Branching, seconds) as engine:
            coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
            issued = dist.group.WORLD._get_sequence_number_for_group
            before = issued()
            for seed in range(8):
                engine.module.takes_middle = seed != 4  # ZeRO-3 must record its order anew
                train_step(engine, seed)
            results.append((training_state(engine), issued() - before))
            assert (run_dir / "heartbeats").exists() == bool(seconds)
            dist.barrier()
        assert not {"reset_step", "fetch_sub_module", "trace_prologue"} & vars(coordinator).keys()
        assert "ds_guard-heartbeat" not in [thread.name for thread in threading.enumerate()] or not seconds
    assert_same_state(results[0][0], results[1][0])
    assert results[0][1] == results[1][1] > 0


@pytest.mark.core
def test_watching_changes_no_weight_adds_no_collective_and_is_undone(two_ranks, tmp_path):
    two_ranks.run(train_with_and_without_watching, tmp_path)


def count_compilations(run_dir):
    graphs = []
    with watched(run_dir, make_config(stage=3)) as engine:
        engine.compile(backend=lambda graph, _inputs: graphs.append(graph) or graph)
        for seed in range(3):
            train_step(engine, seed)
        warm = len(graphs)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for seed in range(6):
                train_step(engine, seed)
    return warm, len(graphs)


def test_watching_zero3_makes_nothing_compile_again(two_ranks, tmp_path):
    for warm, at_end in two_ranks.run(count_compilations, tmp_path):
        assert warm == at_end


def receive_warnings(run_dir):
    received, numbers = [], [signal.SIGUSR1, signal.SIGUSR2]
    earlier = [signal.signal(number, lambda number, _: received.append(number)) for number in numbers]
    with watched(run_dir, make_config()) as engine:
        train_step(engine, 0)
        for number in numbers:
            os.kill(os.getpid(), number)
        wait_until(lambda: sorted(received) == numbers)
    for number, handler in zip(numbers, earlier, strict=True):
        signal.signal(number, handler)
    return Path(run_dir, f"heartbeats/rank-{dist.get_rank()}.stack").read_text()


def test_the_user_signals_reach_the_script_and_dump_nothing(two_ranks, tmp_path):
    assert two_ranks.run(receive_warnings, tmp_path) == ["", ""]
