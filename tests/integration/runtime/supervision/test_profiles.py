"""Each recovery profile resumes a real checkpoint, and is compared with a plain resume of the same one."""

import copy
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

import ds_guard
from ds_guard.liveness.plan import PLAN_VARIABLE, Plan
from ds_guard.ops.supervisor.diagnosis import Diagnosis
from ds_guard.ops.supervisor.profiles import Recovery
from tests.support.training import (
    RELEASE,
    WIDTH,
    assert_same_state,
    make_batch,
    make_config,
    make_engine,
    mean_square,
    train_step,
    training_state,
)

CANNOT_LOAD = pytest.mark.skipif(RELEASE == (0, 17, 6), reason="this release cannot load what it saves here")
MODES = [
    ("fp32", 0),
    ("fp16", 0),
    pytest.param("bf16-accumulate-fp32", 1, marks=CANNOT_LOAD),
    pytest.param("fp16", 2, marks=pytest.mark.core),
    ("bf16", 3),
]
SAVED_STEP = 3


def supervised_with(directory, config, *profiles):
    recovery = Recovery(list(profiles), lint=lambda _: [])
    for _ in profiles:
        recovery.advance(config, Diagnosis("asked for", profiles))
    assert list(recovery.in_force) == list(profiles)
    plan = recovery.applied_to(Plan(heartbeat_dir=Path(directory, "heartbeats"), pulse_seconds=1000))
    return mock.patch.dict(os.environ, {PLAN_VARIABLE: plan.model_dump_json()})


def save(directory, config):
    engine = make_engine(config)
    for step in range(SAVED_STEP):
        train_step(engine, step)
    engine.save_checkpoint(directory)


def resume(directory, config, *profiles):
    written = copy.deepcopy(config)
    with supervised_with(directory, config, *profiles):
        engine = make_engine(config)
    engine.load_checkpoint(directory)
    assert (engine.global_steps, config) == (SAVED_STEP, written)
    return engine


def master_weights(engine):
    from deepspeed.utils import safe_get_full_fp32_param

    if engine.zero_optimization() or type(engine.optimizer).__name__ == "BF16_Optimizer":
        return torch.cat([safe_get_full_fp32_param(p).flatten() for p in engine.module.parameters()])
    return torch.cat([p.detach().flatten() for p in engine.basic_optimizer.param_groups[0]["params"]]).float()


def next_update(engine):
    before = master_weights(engine)
    train_step(engine, 99)
    return master_weights(engine) - before


def with_sgd(config):
    return {**config, "optimizer": {"type": "SGD", "params": {"lr": 0.01}}}


def updates_without_and_with(directory, config, profile):
    save(directory, config)
    return [next_update(resume(directory, config, *profiles)).norm().item() for profiles in ([], [profile])]


@pytest.mark.parametrize(("precision", "stage"), MODES)
def test_clip_outlasts_the_checkpoints_own_limit(two_ranks, tmp_path, precision, stage):
    config = with_sgd(make_config(precision, stage, gradient_clipping=0.001))
    for plain, clipped in two_ranks.run(updates_without_and_with, str(tmp_path), config, "clip"):
        assert clipped / plain == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize(("precision", "stage"), MODES)
def test_lower_lr_halves_the_update_under_a_scheduler(two_ranks, tmp_path, precision, stage):
    config = make_config(precision, stage)
    for plain, lowered in two_ranks.run(updates_without_and_with, str(tmp_path), config, "lower-lr"):
        assert lowered / plain == pytest.approx(0.5, rel=0.02)


def lowered_rates_after_two_restarts(directory):
    config = make_config()
    del config["scheduler"]
    save(directory, config)
    resume(directory, config, "lower-lr").save_checkpoint(directory)
    return resume(directory, config, "lower-lr").get_lr()


def test_lower_lr_does_not_compound_through_checkpoints(one_rank, tmp_path):
    assert one_rank.run(lowered_rates_after_two_restarts, str(tmp_path)) == [[0.01]]


def reset_and_step(directory, config):
    save(directory, config)
    plain, reset = resume(directory, config), resume(directory, config, "reset-optimizer")
    assert torch.equal(master_weights(plain), master_weights(reset))
    assert plain.get_lr() == reset.get_lr()
    rate = reset.get_lr()[0]
    # Adam's very first update has the size of the learning rate in every element.
    return [
        ((next_update(one).abs() / rate - 1).abs() < 0.05).float().mean().item() for one in (plain, reset)
    ]


@pytest.mark.parametrize(("precision", "stage"), MODES)
def test_reset_optimizer_keeps_weights_and_step(two_ranks, tmp_path, precision, stage):
    for plain, reset in two_ranks.run(reset_and_step, str(tmp_path), make_config(precision, stage)):
        assert plain < 0.5 < 0.95 < reset


def switch_to_bf16(directory, config):
    save(directory, config)
    plain, switched = resume(directory, config), resume(directory, config, "bf16")
    assert switched.bfloat16_enabled()
    assert not switched.fp16_enabled()
    torch.testing.assert_close(master_weights(switched), master_weights(plain), rtol=0.01, atol=1e-4)
    expected = next_update(plain)
    before = master_weights(switched)
    switched.backward(mean_square(switched(make_batch(plain, 991))))  # still an fp16 batch
    switched.step()
    update = master_weights(switched) - before
    assert getattr(switched.optimizer, "cur_scale", 1) == getattr(switched.optimizer, "loss_scale", 1) == 1
    switched.save_checkpoint(directory + "/again")
    resume(directory, config, "bf16").load_checkpoint(directory + "/again")
    return torch.cosine_similarity(update, expected, dim=0).item()


@pytest.mark.core
@pytest.mark.parametrize("stage", [pytest.param(0, marks=CANNOT_LOAD), 1, 2, 3])
def test_bf16_resumes_an_fp16_checkpoint(two_ranks, tmp_path, stage):
    for similarity in two_ranks.run(switch_to_bf16, str(tmp_path), make_config("fp16", stage)):
        # Without ZeRO, old releases cannot keep Adam's moments and new ones saved them too small.
        assert similarity > (0.99 if stage else 0.3)


def resume_past_a_poisoned_latest(directory, environment):
    config = make_config()
    save(directory, config)
    unguarded = make_engine(config, guarded=False)
    unguarded.module.last.bias.data.fill_(torch.nan)
    unguarded.save_checkpoint(directory, "global_step9")
    with mock.patch.dict(os.environ, environment):
        engine = make_engine(config)
    return [Path(engine.load_checkpoint(directory, *tag)[0]).parent.name for tag in ([], ["global_step9"])]


@pytest.mark.parametrize(
    ("environment", "loaded"), [({}, "global_step9"), ({"TORCHELASTIC_MAX_RESTARTS": "1"}, "global_step3")]
)
def test_latest_is_passed_over_only_where_restarts_are_on(two_ranks, tmp_path, environment, loaded):
    assert (
        two_ranks.run(resume_past_a_poisoned_latest, str(tmp_path), environment)
        == [[loaded, "global_step9"]] * 2
    )


def wide_net():
    """bitsandbytes quantises the state of no fewer than 4,096 values."""
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, 1024), torch.nn.Linear(1024, 4))


def reset_8_bit_adam(directory, stage):
    from bitsandbytes.optim import Adam8bit

    def build():
        torch.manual_seed(0)
        module = wide_net()
        optimizer = Adam8bit(module.parameters(), lr=0.01)
        return ds_guard.initialize(model=module, optimizer=optimizer, config=config)[0]

    config = make_config(stage=stage)
    del config["optimizer"], config["scheduler"]
    train_step(saved := build(), 0)
    saved.save_checkpoint(directory)
    with supervised_with(directory, config, "reset-optimizer"):
        reset = build()
    reset.load_checkpoint(directory)
    assert any("qmap1" in state for state in reset.basic_optimizer.state.values())
    saved.basic_optimizer.state.clear()
    for engine in (saved, reset):
        train_step(engine, 1)
    assert_same_state(training_state(reset), training_state(saved))


@pytest.mark.parametrize("stage", [0, 2])
def test_reset_optimizer_leaves_8_bit_adam_as_good_as_new(one_rank, tmp_path, stage):
    one_rank.run(reset_8_bit_adam, str(tmp_path), stage)
