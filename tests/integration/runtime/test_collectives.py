"""Ranks agree on their settings, and an engine decides within its own process groups."""

import contextlib
import types

import pytest
import torch
import torch.distributed as dist

import ds_guard
from ds_guard.events.reader import read_events
from ds_guard.runtime.collectives import RankGroup
from tests.support.ranks import Ranks, free_port
from tests.support.training import captured_log, make_config, make_engine, same_on_all
from tests.support.twins import Block, origins, plain_loss, poisoned_batch, train


def train_with(settings_by_rank):
    engine = train(make_engine(make_config(stage=2), Block, **settings_by_rank[dist.get_rank()]), 3, (2,))
    settings, (incident,) = engine.ds_guard.settings, engine.ds_guard.incidents
    engine.destroy()
    return settings.max_consecutive, settings.diagnose, incident.replay_file is not None


@pytest.mark.parametrize("giver", [0, 1])
def test_settings_given_to_one_rank_hold_on_all(two_ranks, tmp_path, giver):
    given = {"run_dir": tmp_path, "save_replays": 1, "max_consecutive": 3, "diagnose": False}
    by_rank = [given if rank == giver else {"run_dir": None} for rank in range(2)]
    assert two_ranks.run(train_with, by_rank, timeout=60) == [(3, False, True)] * 2
    assert [event.step for event in read_events(tmp_path) if event.type == "incident"] == [2]


def test_settings_that_each_rank_acts_on_alone_may_differ(two_ranks, tmp_path):
    by_rank = [{"run_dir": tmp_path / str(rank), "save_replays": 1 - rank} for rank in range(2)]
    assert two_ranks.run(train_with, by_rank, timeout=60) == [(10, True, False)] * 2


def conflict(run_dir):
    with pytest.raises(ds_guard.ConfigError) as caught:
        make_engine(make_config(), on_nonfinite=["skip", "raise"][dist.get_rank()], run_dir=run_dir)
    return str(caught.value)


def test_a_true_conflict_is_an_error_on_all_ranks(two_ranks, tmp_path):
    assert "on_nonfinite is 'skip' on rank 0 and 'raise' on rank 1" in same_on_all(
        two_ranks.run(conflict, tmp_path)
    )
    assert [(event.type, event.reason) for event in read_events(tmp_path)] == [("stop", "config")]


@pytest.fixture(scope="module")
def own_groups():
    """DeepSpeed keeps an engine's groups in globals, which would spoil other tests."""
    with contextlib.closing(Ranks(4)) as ranks:
        yield ranks


def own_group(groups):
    return next(
        made for ranks, made in [(one, dist.new_group(one)) for one in groups] if dist.get_rank() in ranks
    )


def train_in_groups(data_groups, model_groups, stage, run_dir):
    data, model = own_group(data_groups), own_group(model_groups)
    mpu = types.SimpleNamespace()
    for kind, group in (("data", data), ("model", model)):
        setattr(mpu, f"get_{kind}_parallel_group", lambda group=group: group)
        setattr(mpu, f"get_{kind}_parallel_world_size", group.size)
        setattr(mpu, f"get_{kind}_parallel_rank", group.rank)
    module = Block()
    arguments = {"model": module, "model_parameters": module.parameters(), "config": make_config(stage=stage)}
    engine = ds_guard.initialize(**arguments, mpu=mpu, guard={"run_dir": run_dir})[0]
    is_last_team = 3 in (*dist.get_process_group_ranks(data), *dist.get_process_group_ranks(model))
    with captured_log() as log:
        for step in range(3 if is_last_team else 2):
            engine.backward(plain_loss(engine, poisoned_batch(engine, step, step == 1)))
            engine.step()
    engine.destroy()
    return (
        engine.skipped_steps,
        [incident.ranks for incident in engine.ds_guard.incidents],
        origins(engine),
        len(log),
    )


ALONE = [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("data", "model", "stage"),
    [([[0, 2], [1, 3]], ALONE, 2), ([[0, 2], [1, 3]], ALONE, 3), (ALONE, [[0, 2], [1, 3]], 0)],
)
def test_engines_on_their_own_groups_are_judged_apart(own_groups, tmp_path, data, model, stage):
    spared, hit = (0, [], []), (1, [[3]], [("forward", "fragile", [2])])
    results = own_groups.run(train_in_groups, data, model, stage, tmp_path, timeout=240)
    assert results == [(*spared, 0), (*hit, 1), (*spared, 0), (*hit, 0)]
    starts = [event for event in read_events(tmp_path) if event.type == "start"]
    assert [start.world_size for start in starts] == [2, 2]
    assert len({start.engine for start in starts}) == 2


def use_a_grid():
    grid, rank = RankGroup(own_group([[0, 2], [1, 3]]), rows=own_group([[0, 1], [2, 3]])), dist.get_rank()
    assert grid.gather(torch.tensor([rank])).flatten().tolist() == grid.members == [0, 2, 1, 3]
    return (
        grid.ranks_where(rank % 3 == 0),
        grid.share_from([3, 2, 0], f"of {rank}"),
        grid.gather_objects(-rank),
    )


def test_a_grid_of_groups_acts_as_one(own_groups):
    expected = ([0, 3], ["of 3", "of 2", "of 0"], {0: 0, 1: -1, 2: -2, 3: -3})
    assert own_groups.run(use_a_grid, timeout=240) == [expected] * 4


def train_without_a_named_backend(port):
    from deepspeed.utils import groups

    rank = dist.get_rank()
    dist.destroy_process_group()
    groups._WORLD_GROUP = None
    dist.init_process_group(init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    engine = train(make_engine(make_config(stage=2), Block), 2, (2,))
    return origins(engine), ds_guard.finite_mean(float(rank))


def test_a_group_made_with_no_backend_named():
    with contextlib.closing(Ranks(2)) as ranks:
        assert (
            ranks.run(train_without_a_named_backend, free_port())
            == [([("forward", "fragile", [2])], 0.5)] * 2
        )
