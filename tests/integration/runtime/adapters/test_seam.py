"""Each method is wrapped once, and `destroy` and `uninstall` undo every change."""

import copy
import gc
import inspect
import os
import sys
import weakref
from unittest import mock

import pytest
import torch

import ds_guard
from ds_guard.liveness.plan import PLAN_VARIABLE, Plan
from tests.support.training import (
    bad_gradient,
    captured_log,
    make_batch,
    make_config,
    make_engine,
    train_step,
)
from tests.support.twins import Block, outcome, train


def footprint(engine):
    """The methods that shadow a class's, and the number of hooks."""
    owners = [engine, engine.optimizer, *engine.module.modules()]
    shadowing = [
        sorted(name for name, value in vars(one).items() if inspect.isfunction(value)) for one in owners
    ]
    tables = [
        table for module in owners[2:] for name, table in vars(module).items() if name.endswith("_hooks")
    ]
    tables += [parameter._backward_hooks or {} for parameter in engine.module.parameters()]
    return shadowing, list(map(len, tables)), hasattr(engine.optimizer, "overflow")


def attach_and_destroy(stage, directory):
    config = make_config("fp32", stage)
    config["zero_optimization"]["contiguous_gradients"] = False
    plan = Plan(heartbeat_dir=directory, pulse_seconds=1000, learning_rate_factor=0.5, reset_optimizer=True)
    engine, plain = (make_engine(config, Block, guarded=False) for _ in range(2))
    with mock.patch.dict(os.environ, {PLAN_VARIABLE: plan.model_dump_json()}):
        # The fault cannot be replayed, so that the real passes are being traced at the end.
        guard = ds_guard.attach(engine, {"max_held_bytes": 0})
    assert not hasattr(engine.load_checkpoint.__wrapped__, "__wrapped__")
    train(engine, 2, bad_steps=(2,))
    train(plain, 1)
    assert footprint(engine) != footprint(plain)
    for one in (engine, plain):
        one.destroy()
    assert footprint(engine) == footprint(plain)
    return len(guard.incidents)


@pytest.mark.core
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_destroy_undoes_every_wrap_and_hook(one_rank, tmp_path, stage):
    assert one_rank.run(attach_and_destroy, stage, tmp_path) == [1]


def wrapped_again_then_destroyed():
    engine, plain = (make_engine(make_config(), guarded=on) for on in (True, False))
    ours = engine._take_model_step
    engine._take_model_step = theirs = lambda *args: ours(*args)
    for one in (engine, plain):
        one.destroy()
        train_step(one, 0, bad_gradient(one, ranks=(0,)))
    return engine._take_model_step is theirs, outcome(engine) == outcome(plain), engine.ds_guard.incidents


def test_a_later_wrapper_outlives_destroy_and_ours_falls_silent(one_rank):
    assert one_rank.run(wrapped_again_then_destroyed) == [(True, True, [])]


def guard_is_freed():
    engine = make_engine(make_config(stage=2))
    train_step(engine, 0)
    model, guard = engine.module, weakref.ref(engine.ds_guard)
    engine.destroy()
    del engine.ds_guard
    gc.collect()
    return guard() is None, model.training


def test_a_model_does_not_keep_a_destroyed_guard(one_rank):
    assert one_rank.run(guard_is_freed) == [(True, True)]


def call_a_copy_of_the_model():
    engine = make_engine(make_config())
    average = copy.deepcopy(engine.module)
    average(make_batch(engine, 0) * torch.nan).sum().backward()
    train_step(engine, 0)
    return engine.ds_guard.incidents


def test_a_copy_of_the_model_is_not_watched(one_rank):
    assert one_rank.run(call_a_copy_of_the_model) == [[]]


def install_under_an_elastic_agent():
    import deepspeed
    from transformers import Trainer

    def patched():
        return deepspeed.initialize, dict(vars(Trainer)), list(sys.meta_path)

    ds_guard.uninstall()  # what earlier tests in this process have left
    before = patched()
    with mock.patch.dict(os.environ, TORCHELASTIC_MAX_RESTARTS="1"):
        ds_guard.install()
        assert Trainer.train is not before[1]["train"]
        ds_guard.uninstall()
        assert patched() == before
        with mock.patch.dict(sys.modules):
            del sys.modules["transformers.trainer"]
            ds_guard.install()
            assert sys.meta_path != before[2]
            ds_guard.uninstall()
    return patched() == before


def test_uninstall_undoes_every_global_patch(one_rank):
    assert one_rank.run(install_under_an_elastic_agent) == [True]


def failures_of_a_callback():
    engine, plain = (make_engine(make_config(), guarded=on) for on in (True, False))
    errors = [OSError("disk 1 is gone"), OSError("disk 2 is gone"), KeyError("layer"), OSError("no route")]
    with (
        captured_log() as log,
        mock.patch.object(engine.ds_guard.progress, "after_update", side_effect=errors),
    ):
        for seed in range(4):
            train_step(engine, seed)
            train_step(plain, seed)
    assert outcome(engine) == outcome(plain)
    return [line.partition("failed (")[2].partition("); the run")[0] for line in log]


def test_each_different_failure_of_the_guard_is_logged_once(one_rank):
    expected = ["OSError('disk 1 is gone')", "KeyError('layer')", "OSError('no route')"]
    assert one_rank.run(failures_of_a_callback) == [expected]
