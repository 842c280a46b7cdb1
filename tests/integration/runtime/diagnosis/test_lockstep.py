"""A model's own collectives cannot hang a replay."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from tests.support.training import make_batch, make_config, make_engine, same_on_all
from tests.support.twins import Block, origins, outcome, plain_loss, train

FOUND = ("forward", "fragile", [2])


def gather(values):
    parts = [torch.empty_like(values) for _ in range(2)]
    dist.all_gather(parts, values)
    return sum(parts)


def gather_objects(values):
    parts = [None, None]
    dist.all_gather_object(parts, "x" * (1 + 50 * dist.get_rank()))
    return values * len(parts[1])


def swap(values):
    received = torch.empty_like(values)
    # Under NCCL, two ranks that both send first wait for each other.
    for sender in (0, 1):
        dist.send(values, 1 - sender) if dist.get_rank() == sender else dist.recv(received, sender)
    return received


COLLECTIVES = {
    "all_reduce": lambda values: dist.all_reduce(values) or values,
    "asynchronous": lambda values: dist.all_reduce(values, async_op=True).wait() and values,
    "all_gather": gather,
    "objects": gather_objects,
    "barrier": lambda values: dist.barrier() or values,
    "functional": lambda values: functional.all_reduce(values, "sum", dist.group.WORLD) + 0,
    "send": swap,
}


def communicating(collective, fails_on_call=None):
    class Communicating(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            if self.calls == fails_on_call and dist.get_rank() == 0:
                raise RuntimeError("broken on replay")
            return super().forward(x) + COLLECTIVES[collective](x.clamp(max=1).mean(0)) / 100

    return Communicating


def second_call_counts_on(rank):
    def loss_of(engine, batch):
        total, other = plain_loss(engine, batch), plain_loss(engine, make_batch(engine, 7))
        return total + other if dist.get_rank() == rank else total

    return loss_of


def compare(collective, stage=2, uneven_rank=None, fails_on_call=None):
    loss_of = plain_loss if uneven_rank is None else second_call_counts_on(uneven_rank)
    model = communicating(collective, fails_on_call)
    config = make_config(stage=stage)
    ours, plain = (
        train(make_engine(config, model, diagnose=on), 2 if fails_on_call else 4, (2,), loss_of)
        for on in (True, False)
    )
    assert outcome(ours) == outcome(plain)
    return origins(ours), ours.ds_guard.incidents[0].origin_reason


@pytest.mark.parametrize("uneven_rank", [None, 0, 1])
@pytest.mark.parametrize("collective", [name for name in COLLECTIVES if name != "send"])
def test_origin_is_found_whatever_calls_the_ranks_made(two_ranks, collective, uneven_rank):
    assert two_ranks.run(compare, collective, uneven_rank=uneven_rank, timeout=60) == [([FOUND], None)] * 2


@pytest.mark.core
def test_beside_the_gathers_of_zero3(two_ranks):
    assert two_ranks.run(compare, "all_reduce", 3, timeout=60) == [([FOUND], None)] * 2


@pytest.mark.core
@pytest.mark.parametrize("stage", [2, 3])
def test_a_rank_that_fails_before_its_collective(two_ranks, stage):
    found, reason = same_on_all(two_ranks.run(compare, "all_reduce", stage, fails_on_call=3, timeout=60))
    assert found == [None]
    assert "broken on replay) (rank 0)" in reason


def test_sends_to_single_ranks_are_not_replayed(two_ranks):
    found, reason = same_on_all(two_ranks.run(compare, "send", timeout=60))
    assert found == [None]
    assert "sends to single ranks" in reason


def with_gathers_of_its_own(kind, diagnose):
    import deepspeed

    inference = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": make_config(stage=3)["zero_optimization"],
    }
    torch.manual_seed(0)
    teacher = deepspeed.initialize(model=Block(), config=inference)[0]

    class Gathering(Block):
        def __init__(self):
            super().__init__()
            # DeepSpeed gathers a weight by itself if its module runs, or if `forward` gets it from there.
            self.spare = torch.nn.Linear(8, 8).requires_grad_(False)
            self.weights = [self.spare.weight]

        def forward(self, x):
            with torch.no_grad():
                if kind == "teacher":
                    extra = teacher(x.clamp(max=1)).mean()
                else:
                    with deepspeed.zero.GatheredParameters(self.weights):
                        extra = self.weights[0].mean()
            return super().forward(x) + extra

    # Rank 0 holds nothing, so it leaves the replay at once.
    room = {"max_held_bytes": 0} if dist.get_rank() == 0 else {"max_held_bytes": 2**20}
    engine = train(make_engine(make_config(stage=3), Gathering, diagnose=diagnose, **room), 4, (2, 3))
    return outcome(engine), origins(engine)


@pytest.mark.parametrize("kind", ["teacher", "parameter"])
def test_gathers_that_the_model_begins_are_left_in_order(two_ranks, kind):
    runs = (two_ranks.run(with_gathers_of_its_own, kind, on, timeout=60) for on in (True, False))
    for (ours, found), (plain, _) in zip(*runs, strict=True):
        assert (ours, found) == (plain, [None, FOUND])
