"""Checkpoints: no non-finite state gets in, and the guard's counters travel along."""

import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ds_guard
from tests.support.training import (
    Net,
    assert_same_state,
    bad_gradient,
    make_config,
    make_engine,
    same_on_all,
    train_step,
    training_state,
)

pytestmark = pytest.mark.core


class Masked(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("average", torch.zeros(2))


def poison(engine, place):
    inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
    weight = engine.module.middle.weight
    tensor = {
        "middle.weight": getattr(weight, "ds_tensor", weight),
        "average": engine.module.average,
        "optimizer state exp_avg_sq": next(iter(inner.state.values()))["exp_avg_sq"],
    }[place]
    tensor.data.view(-1)[0] = math.nan if place == "average" else math.inf


def save_poisoned(config, directory, place):
    engine = make_engine(config, Masked)
    train_step(engine, 0)
    engine.save_checkpoint(directory)
    train_step(engine, 1)
    if dist.get_rank() == 1:
        poison(engine, place)
    with pytest.raises(ds_guard.NonFiniteError) as caught:
        engine.save_checkpoint(directory)
    return caught.value.step, str(caught.value)


@pytest.mark.parametrize("place", ["middle.weight", "average", "optimizer state exp_avg_sq"])
@pytest.mark.parametrize(("precision", "stage"), [("fp32", 0), ("fp16", 0), ("bf16", 2), ("fp32", 3)])
def test_poisoned_save_is_refused_on_all_ranks(two_ranks, tmp_path, precision, stage, place):
    step, message = same_on_all(
        two_ranks.run(save_poisoned, make_config(precision, stage), str(tmp_path), place)
    )
    assert step == 2
    assert f"on rank 1: {place}" in message
    assert (tmp_path / "latest").read_text() == "global_step1"
    assert not (tmp_path / "global_step2").exists()


def save_with_nan_padding(directory):
    engine = make_engine(make_config("fp32", 3), lambda: torch.nn.Linear(8, 3))
    train_step(engine, 0)
    if dist.get_rank() == 1:
        engine.module.bias.ds_tensor.data[-1] = math.nan
        engine.optimizer.fp32_partitioned_groups_flat[0].data[-1] = math.nan
    return engine.save_checkpoint(directory)


def test_padding_of_a_shard_is_no_reason_to_refuse(two_ranks, tmp_path):
    assert two_ranks.run(save_with_nan_padding, str(tmp_path)) == [True, True]


def save_weights(stage, directory):
    engine = make_engine(make_config("bf16", stage), Masked)
    train_step(engine, 0)
    if stage == 3 or dist.get_rank() == 0:
        engine.save_16bit_model(directory, "clean.bin")
        if dist.get_rank() == (stage == 3):
            poison(engine, "middle.weight")
        with pytest.raises(ds_guard.NonFiniteError):
            engine.save_16bit_model(directory, "poisoned.bin")
    dist.barrier()
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.mark.parametrize("stage", [2, 3])
def test_16bit_save_adds_no_collective_outside_zero3(two_ranks, tmp_path, stage):
    assert two_ranks.run(save_weights, stage, str(tmp_path), timeout=60) == [["clean.bin"]] * 2


def resume(config, directory, saver_guarded, loader_guarded):
    saver = make_engine(config, guarded=saver_guarded, max_consecutive=3)
    train_step(saver, 0)
    for seed in (1, 2) if saver_guarded else ():
        train_step(saver, seed, bad_gradient(saver))
    own_state = {"epoch": 7}
    saver.save_checkpoint(directory, None, own_state)
    assert own_state == {"epoch": 7}

    loader = make_engine(config, guarded=loader_guarded, max_consecutive=3)
    assert loader.load_checkpoint(directory)[1]["epoch"] == 7
    assert_same_state(training_state(saver), training_state(loader))
    if not loader_guarded:
        return None
    try:
        train_step(loader, 3, bad_gradient(loader))
    except ds_guard.NonFiniteError as error:
        return error.step
    return "went on"


@pytest.mark.parametrize(
    ("saver", "loader", "outcome"), [(True, True, 4), (True, False, None), (False, True, "went on")]
)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_counters_travel_with_the_checkpoint(two_ranks, tmp_path, stage, saver, loader, outcome):
    assert two_ranks.run(resume, make_config("fp32", stage), str(tmp_path), saver, loader) == [outcome] * 2
    # Loading where ds_guard is not installed must not need its classes.
    assert not any(b"ds_guard." in path.read_bytes() for path in tmp_path.glob("*/*.pt"))
