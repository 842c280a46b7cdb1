"""Only what reaches the update skips a step or counts."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ds_guard.runtime.adapters.engine import EngineAdapter
from tests.support.training import (
    RELEASE,
    WIDTH,
    Net,
    bad_gradient,
    make_batch,
    make_config,
    make_engine,
    mean_square,
    same_on_all,
    train_step,
)
from tests.support.twins import Block, nan_batch, origins, outcome, plain_loss, poisoned_batch

DROPS = {
    "engine": lambda engine: engine.zero_grad(),
    "optimizer": lambda engine: engine.optimizer.zero_grad(),
    "in place": lambda engine: engine.module.zero_grad(set_to_none=False),
}


def run_with(has_hooks, function, *arguments):
    """Hooks are what a run with accumulation gets. These loops are simpler without it."""
    without_view = mock.patch.object(EngineAdapter, "reduces_each_pass_in_view", False)
    with without_view if has_hooks else contextlib.nullcontext():
        return function(*arguments)


def drops_bad_batches(engine, drop):
    for seed in range(6):
        engine.backward(plain_loss(engine, nan_batch(engine, seed, seed % 2 == 0 and dist.get_rank() == 1)))
        engine.step() if seed % 2 else DROPS[drop](engine)


def mends_gradients(engine, _):
    for seed in range(3):
        engine.backward(plain_loss(engine, nan_batch(engine, seed, True)))
        for parameter in engine.parameters():
            parameter.grad.nan_to_num_(0.5, 1, -1)
        engine.step()


def mends_zero_shards(engine, _):
    from deepspeed.utils import safe_get_full_grad, safe_set_full_grad

    for seed in range(3):
        engine.backward(plain_loss(engine, nan_batch(engine, seed, True)))
        for parameter in engine.parameters():
            safe_set_full_grad(parameter, safe_get_full_grad(parameter).nan_to_num(0.5, 1, -1))
        engine.step()


def probes_gradients(engine, _):
    for seed in range(3):
        probe = plain_loss(engine.module, nan_batch(engine, seed, True))
        assert not torch.autograd.grad(probe, list(engine.parameters()))[0].isfinite().all()
        train_step(engine, seed)


def evaluates_with_gradients(engine, mode):
    for seed in range(3):
        engine.train(mode == "train")
        engine(nan_batch(engine, seed, True))
        engine.train()
        train_step(engine, seed)


def takes_a_generators_backward(critic, _):
    generator = nn.Linear(WIDTH, WIDTH, device=critic.device)
    for seed in range(3):
        mean_square(critic.module(generator(nan_batch(critic, seed, True)))).backward()
        critic.zero_grad()
        train_step(critic, seed)


def beside_plain_deepspeed(loop, option, precision, stage):
    engines = [
        make_engine(make_config(precision, stage), Net, on, on_nonfinite="raise") for on in (True, False)
    ]
    for engine in engines:
        loop(engine, option)
    assert outcome(engines[0]) == outcome(engines[1])
    return engines[0].ds_guard.incidents, engines[0].global_steps, engines[0].skipped_steps


@pytest.mark.core
@pytest.mark.parametrize(
    ("loop", "option", "precision", "stage"),
    [
        *((drops_bad_batches, drop, precision, 0) for drop in DROPS for precision in ("fp32", "fp16")),
        (mends_gradients, None, "fp32", 0),
        (mends_gradients, None, "fp16", 0),
        (mends_zero_shards, None, "fp32", 3),
        (probes_gradients, None, "fp32", 0),
        (probes_gradients, None, "fp32", 2),
        (evaluates_with_gradients, "eval", "fp32", 2),
        (evaluates_with_gradients, "train", "fp32", 0),
        (takes_a_generators_backward, None, "fp32", 0),
    ],
)
@pytest.mark.parametrize("has_hooks", [False, True])
def test_fault_that_never_reaches_the_update(two_ranks, has_hooks, loop, option, precision, stage):
    assert (
        two_ranks.run(run_with, has_hooks, beside_plain_deepspeed, loop, option, precision, stage)
        == [([], 3, 0)] * 2
    )


class Imputing(Net):
    def forward(self, inputs_embeds):
        return super().forward(inputs_embeds.nan_to_num())


def features_that_the_model_mends(deferred):
    engine = make_engine(make_config(stage=2), Imputing, deferred=deferred)
    for ranks in ((), (1,)):
        with bad_gradient(engine, ranks=ranks)():
            engine.backward(mean_square(engine(inputs_embeds=nan_batch(engine, 0, dist.get_rank() == 0))))
            engine.step()
    return [(incident.step, incident.kind, incident.ranks) for incident in engine.ds_guard.incidents]


@pytest.mark.parametrize("deferred", [False, True])
def test_features_that_the_model_mends_are_no_fault(two_ranks, deferred):
    assert two_ranks.run(features_that_the_model_mends, deferred) == [[(2, "gradient", [1])]] * 2


def harmless_fault_then_a_real_one(harmless):
    engine = make_engine(make_config(), lambda: Block("backward"), max_held_bytes=200_000)
    loss = plain_loss(engine.module, nan_batch(engine, 0, dist.get_rank() == 0))
    if harmless == "dropped":
        engine.backward(loss)
        engine.zero_grad()
    elif harmless == "probed":
        torch.autograd.grad(loss, list(engine.parameters()))
    else:
        for seed in range(20):
            engine(make_batch(engine, seed))
    engine.backward(plain_loss(engine, poisoned_batch(engine, 1, True)))
    engine.step()
    (incident,) = engine.ds_guard.incidents
    return incident.ranks, incident.origin.micro_batch, math.isfinite(incident.loss), origins(engine)


@pytest.mark.parametrize("harmless", ["dropped", "probed", "evaluated"])
@pytest.mark.parametrize("has_hooks", [False, True])
def test_a_harmless_fault_does_not_take_the_blame_for_a_real_one(two_ranks, has_hooks, harmless):
    found = same_on_all(two_ranks.run(run_with, has_hooks, harmless_fault_then_a_real_one, harmless))
    assert found == ([1], 1, True, [("backward", "fragile", [2])])


def one_parameter_is_always_mended():
    engine = make_engine(make_config())
    with bad_gradient(engine, "last.bias", ranks=(0, 1))(), bad_gradient(engine)():
        engine.backward(plain_loss(engine, make_batch(engine, 0)))
        engine.module.last.bias.grad.nan_to_num_(0, 0, 0)
        engine.step()
    (incident,) = engine.ds_guard.incidents
    return incident.ranks, incident.origin.module, [tensor.name for tensor in incident.tensors]


def test_a_mended_gradient_is_left_out_of_the_report(two_ranks):
    assert same_on_all(two_ranks.run(one_parameter_is_always_mended)) == ([1], "middle", ["middle.weight"])


def step_with_a_bad_outsider(is_optimized, precision):
    import ds_guard

    model, outsider = Net(), nn.Parameter(torch.zeros(1))
    trained = list(model.parameters()) + [outsider] * is_optimized
    if not is_optimized:
        model.outsider = outsider
    config = make_config(precision, gradient_clipping=0)
    engine = ds_guard.initialize(model=model, model_parameters=trained, config=config)[0]
    engine.backward(plain_loss(engine, make_batch(engine, 0)) + outsider.float().sqrt().sum())
    engine.step()
    return engine.was_step_applied(), bool(outsider.isfinite())


@pytest.mark.parametrize(("is_optimized", "precision"), [(True, "fp32"), (False, "fp32"), (False, "bf16")])
def test_the_optimizers_parameters_decide_and_not_the_models(one_rank, is_optimized, precision):
    assert one_rank.run(step_with_a_bad_outsider, is_optimized, precision) == [(not is_optimized, True)]


def loop_that_calls_the_module():
    engine = make_engine(make_config(stage=2), Block)
    engine.backward(plain_loss(engine.module, poisoned_batch(engine, 0, True)))
    engine.step()
    return origins(engine)


@pytest.mark.skipif(RELEASE < (0, 18), reason="DeepSpeed needs its own forward")
def test_a_loop_that_calls_the_module_itself_gets_an_origin(two_ranks):
    assert two_ranks.run(loop_that_calls_the_module) == [[("forward", "fragile", [2])]] * 2


def fault_before_a_reduction_that_was_put_off(stage):
    engine = make_engine(make_config(stage=stage), Block)
    with engine.no_sync():
        for number in (1, 2):
            engine.backward(plain_loss(engine, poisoned_batch(engine, number, number == 2)))
    engine.backward(plain_loss(engine, poisoned_batch(engine, 3, False)))
    engine.step()
    (incident,) = engine.ds_guard.incidents
    return incident.ranks, incident.origin.micro_batch, origins(engine)


@pytest.mark.parametrize("stage", [0, 1])
def test_a_fault_under_no_sync_is_found_in_its_own_pass(two_ranks, stage):
    found = two_ranks.run(fault_before_a_reduction_that_was_put_off, stage)
    assert found == [([1], 2, [("forward", "fragile", [2])])] * 2


def mends_in_a_hook():
    engine = make_engine(make_config(stage=2), max_consecutive=2)
    for parameter in engine.parameters():
        parameter.register_hook(torch.nan_to_num)
    for seed in range(3):
        engine.backward(plain_loss(engine, nan_batch(engine, seed, True)))
        engine.step()
    return [(incident.kind, incident.action, incident.consecutive) for incident in engine.ds_guard.incidents]


def test_a_bad_loss_whose_gradients_a_hook_mends_is_reported_and_does_not_count(two_ranks):
    assert two_ranks.run(mends_in_a_hook) == [[("loss", "applied", 0)] * 3] * 2
