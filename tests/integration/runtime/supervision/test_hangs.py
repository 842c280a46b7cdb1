"""Hangs planted in real ranks that have a run directory and no supervisor."""

import contextlib
import ctypes
import os
import re
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.hanging import GATE, HangingRanks
from tests.support.ranks import DEVICE
from tests.support.training import WIDTH, Net, make_config, make_engine, mean_square, train_step

pytestmark = pytest.mark.long
gloo_only = pytest.mark.skipif(DEVICE != "cpu", reason="NCCL may pair unlike collectives and go on")


@pytest.fixture(autouse=True)
def quick_reports(monkeypatch):
    monkeypatch.setenv("DS_GUARD_HANG_SECONDS", "2")
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "2000")  # older releases record nothing by default


@pytest.fixture(scope="module")
def ranks():
    with contextlib.closing(HangingRanks(2)) as pair:
        yield pair


def cause_of(notice):
    """Without the numbers that depend on the release of DeepSpeed, or on this file's layout."""
    cause, _, rest = notice.message.partition("; no progress for ")
    assert re.match(rf"\d+ s in step {notice.step + 1}\b", rest)
    return re.sub(r"(?<=#)\d+|(?<=\.py:)\d+", "N", cause)


def stack_in(notice, rank):
    return re.search(rf"^rank {rank}:\n((?:  .*\n?)+)", notice.message, re.MULTILINE).group(1)


@contextlib.contextmanager
def trained(run_dir, stage=0, model=Net, steps=4):
    engine = make_engine(make_config(stage=stage), model, run_dir=run_dir)
    for seed in range(steps):
        train_step(engine, seed)
    yield engine
    if engine.ds_guard.is_attached:
        engine.destroy()


def wait_for_data(run_dir):
    os.close(os.open(run_dir / GATE, os.O_RDONLY))


def stop(run_dir):
    os.kill(os.getpid(), signal.SIGSTOP)


def hold_the_gil(run_dir):
    os.close(ctypes.PyDLL(None).open(bytes(run_dir / GATE), os.O_RDONLY))


def one_rank_strays(run_dir, rank, fault, stage=0):
    with trained(run_dir, stage) as engine:
        engine.save_checkpoint(str(run_dir / "saved"))  # which must not pass for the cause
        if dist.get_rank() == rank:
            fault(run_dir)
        train_step(engine, 9)


@pytest.mark.parametrize(("late", "stage", "collective"), [(1, 2, "all_reduce"), (0, 3, "all_gather")])
def test_a_rank_that_waits_for_data(ranks, tmp_path, late, stage, collective):
    notice = ranks.notice_of(one_rank_strays, tmp_path, late, wait_for_data, stage)
    assert re.fullmatch(
        rf"rank {late} has not arrived \(in wait_for_data, test_hangs.py:N\); "
        rf"rank {1 - late} waits in {collective}\w* #N",
        cause_of(notice),
    )
    assert (notice.ranks, notice.step) == ([late], 4)
    assert stack_in(notice, late).rstrip().endswith("os.O_RDONLY))")
    waiting = stack_in(notice, 1 - late)
    assert "in train_step" in waiting and "deepspeed/runtime/engine.py" not in waiting


def test_a_stopped_rank(ranks, tmp_path):
    notice = ranks.notice_of(one_rank_strays, tmp_path, 0, stop)
    assert cause_of(notice) == "rank 0 is stopped by a signal or a debugger; rank 1 waits in all_reduce #N"
    assert notice.ranks == [0]


def test_a_rank_that_holds_the_gil(ranks, tmp_path):
    notice = ranks.notice_of(one_rank_strays, tmp_path, 1, hold_the_gil)
    assert cause_of(notice) == (
        "rank 1 holds the GIL (in hold_the_gil, test_hangs.py:N); rank 0 waits in all_reduce #N"
    )
    assert notice.ranks == [1]
    assert stack_in(notice, 1).rstrip().endswith("in hold_the_gil")


def one_rank_runs_out_of_batches(run_dir):
    with trained(run_dir) as engine:
        dist.all_reduce(values := torch.ones(3, device=engine.device))
        if dist.get_rank() == 1:
            engine.destroy()
            wait_for_data(run_dir)
        dist.all_reduce(values)
        values.sum().item()


def test_a_rank_that_has_left_training(ranks, tmp_path):
    notice = ranks.notice_of(one_rank_runs_out_of_batches, tmp_path)
    assert cause_of(notice) == "rank 1 has left training; rank 0 waits in all_reduce #N"


def all_stand_in_one_line(run_dir):
    """As under NCCL, collectives return at once, more are queued, and a rank waits somewhere else."""
    with trained(run_dir) as engine:
        group, values = dist.new_group(), torch.ones(2, 3, device=engine.device)

        def queue():
            return [
                dist.all_reduce(values[0], group=group, async_op=True),
                dist.broadcast(values[1], 0, async_op=True),
            ]

        for work in queue():  # NCCL blocks in a first call, while it connects
            work.wait()
        early = queue() if dist.get_rank() != 1 else []
        wait_for_data(run_dir)
        for work in early or queue():
            work.wait()


def test_a_waiting_rank_is_known_without_its_frame(ranks, tmp_path):
    assert cause_of(ranks.notice_of(all_stand_in_one_line, tmp_path)) == (
        "rank 1 has not arrived (in wait_for_data, test_hangs.py:N); rank 0 waits in all_reduce #N"
    )


def test_three_ranks_without_the_flight_recorder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    notice = HangingRanks(3).notice_of(all_stand_in_one_line, tmp_path, goes_on=False)
    assert cause_of(notice) == (
        "rank 1 has not arrived (in wait_for_data, test_hangs.py:N); ranks 0, 2 wait in collective #N"
    )


class Experts(nn.Module):
    """All its layers have one size, so ranks that part stay in step for a while."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head = nn.Linear(WIDTH, WIDTH)
        self.skipped = ()

    def forward(self, x):
        return self.head(sum(one(x) for place, one in enumerate(self.experts) if place not in self.skipped))


def one_rank_skips_an_expert(run_dir, steps, skipped_by_rank, averages_loss):
    with trained(run_dir, 3, Experts, steps) as engine:
        group = dist.new_group()
        dist.barrier(group)

        def loss_of(output):
            if averages_loss:
                dist.all_reduce(total := output.detach().sum(), group=group)
                total.item()
            return mean_square(output)

        engine.module.skipped = skipped_by_rank[dist.get_rank()]
        for seed in range(3):
            train_step(engine, seed, loss_of=loss_of)


@pytest.mark.parametrize(
    ("steps", "skipped", "averages_loss", "sides", "blamed"),
    [
        pytest.param(
            4,
            [(1,), ()],
            True,
            "experts.1: rank 0 called experts.2, rank 1 called experts.1",
            [0],
            id="recorded",
        ),
        pytest.param(
            0,
            [(), (1,)],
            True,
            "experts.1: rank 1 called experts.2, rank 0 called experts.1",
            [],
            id="first-step",
        ),
        pytest.param(
            4,
            [(), (1,)],
            False,
            "experts.1: rank 1 called experts.2, rank 0 called experts.1",
            [1],
            id="backward",
            marks=[gloo_only, pytest.mark.core],
        ),
        pytest.param(
            4,
            [(0,), (0, 2)],
            False,
            "experts.2: rank 1 called experts.3, rank 0 called experts.2",
            [],
            id="all-departed",
            marks=gloo_only,
        ),
    ],
)
def test_a_skipped_expert_under_zero3(ranks, tmp_path, steps, skipped, averages_loss, sides, blamed):
    notice = ranks.notice_of(one_rank_skips_an_expert, tmp_path, steps, skipped, averages_loss, goes_on=False)
    assert cause_of(notice) == f"the ranks parted at module {sides}"
    assert notice.ranks == blamed
    assert "set_z3_leaf_modules" in notice.message


def only_one_rank_saves(run_dir, has_barrier):
    with trained(run_dir) as engine:
        if dist.get_rank() == 0:
            engine.save_checkpoint(str(run_dir / "saved"))
        if has_barrier:
            dist.barrier()
        train_step(engine, 9)


@pytest.mark.parametrize(
    ("has_barrier", "cause"),
    [
        pytest.param(
            False, r"the ranks (wait for each other|differ in collective #N): rank 1 .*, rank 0 .*", id="step"
        ),
        pytest.param(
            True,
            r"the ranks differ in collective #N: rank 1 called barrier, rank 0 called all_gather",
            id="barrier",
            marks=gloo_only,
        ),
    ],
)
def test_a_save_on_one_rank_alone_is_not_taken_for_a_long_save(ranks, tmp_path, has_barrier, cause):
    notice = ranks.notice_of(only_one_rank_saves, tmp_path, has_barrier, goes_on=False)
    assert re.fullmatch(f"only rank 0 is saving; {cause}", cause_of(notice))
    assert notice.ranks == [0]
    assert "save_checkpoint" in stack_in(notice, 0)
