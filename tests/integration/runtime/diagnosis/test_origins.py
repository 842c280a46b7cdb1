"""The fault suite, and what diagnosis may and may not do to a run."""

import math
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.planted_faults import BY_NAME, Formula, step_through
from tests.support.ranks import DEVICE
from tests.support.training import (
    Net,
    assert_same_state,
    bad_gradient,
    is_finite,
    make_batch,
    make_config,
    make_engine,
    mean_square,
    same_on_all,
    train_step,
    training_state,
)
from tests.support.twins import Block, nan_batch, origins, plain_loss, train


def plant(name, stage, reentrant=None):
    fault = BY_NAME[name]
    config = make_config(fault.precision, stage, accumulation=2)
    engine = make_engine(config, lambda: fault.build(reentrant), sanitize_inputs=False)
    step_through(engine, fault)
    (incident,) = engine.ds_guard.incidents
    return incident


def check_origin(incident, fault, stage):
    shared_by_gather = fault.name == "corrupt weight" and stage == 3
    assert (incident.kind, incident.ranks) == (fault.kind, [0, 1] if shared_by_gather else [1])
    if fault.phase is None:
        assert incident.origin is None
        assert incident.origin_reason.startswith("not reproducible")
        return
    origin = incident.origin
    assert origin, incident.origin_reason
    found = (origin.phase, origin.module, origin.rank, origin.micro_batch, incident.samples)
    assert found == (fault.phase, fault.module, 1, 2, fault.samples), origin


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("name", BY_NAME)
def test_fault_is_traced_to_its_cause(two_ranks, name, stage):
    check_origin(same_on_all(two_ranks.run(plant, name, stage)), BY_NAME[name], stage)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", ["fully masked attention row", "square root at zero"])
def test_under_activation_checkpointing(two_ranks, name, stage, reentrant):
    check_origin(same_on_all(two_ranks.run(plant, name, stage, reentrant)), BY_NAME[name], stage)


class Restless(Net):
    """Draws from every generator, and keeps state in buffers and in a plain attribute."""

    fail_on_call = None

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        x = self.norm(self.first(x)) * (1 + random.random() + numpy.random.rand())
        if self.calls == self.fail_on_call:
            raise RuntimeError("broken on replay")
        return self.last(nn.functional.dropout(self.middle(x), 0.2))


def run_through_a_fault(stage, diagnose, loss_fault=False, fail_on_call=None):
    random.seed(0)
    numpy.random.seed(0)
    config = make_config("fp32", stage, wall_clock_breakdown=True)
    engine = make_engine(config, Restless, diagnose=diagnose)
    engine.module.fail_on_call = fail_on_call if dist.get_rank() == 1 else None
    train_step(engine, 0)
    train_step(engine, 1)
    if loss_fault:
        train_step(engine, 2, loss_of=lambda out: mean_square(out) + (math.nan if dist.get_rank() else 0))
    else:
        train_step(engine, 2, bad_gradient(engine))
    engine.module.fail_on_call = None
    for seed in (3, 4, 5):
        train_step(engine, seed)
    return training_state(engine), engine.module.calls, engine.ds_guard.incidents[0]


def compare_with_undiagnosed(stage, **fault):
    state, calls, incident = run_through_a_fault(stage, True, **fault)
    plain_state, plain_calls, undiagnosed = run_through_a_fault(stage, False, **fault)
    assert_same_state(state, plain_state)
    assert is_finite(state)
    assert calls == plain_calls == 6
    assert (undiagnosed.origin, undiagnosed.origin_reason) == (None, "diagnose is off")
    return incident


@pytest.mark.core
@pytest.mark.parametrize("loss_fault", [False, True], ids=["skipped step", "applied step"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_diagnosis_leaves_no_trace(two_ranks, stage, loss_fault):
    incident = same_on_all(two_ranks.run(compare_with_undiagnosed, stage, loss_fault=loss_fault))
    assert incident.origin.phase == ("loss" if loss_fault else "backward")


@pytest.mark.core
@pytest.mark.parametrize("stage", [2, 3])
def test_replay_that_fails_on_one_rank_hangs_nobody(two_ranks, stage):
    incident = same_on_all(two_ranks.run(compare_with_undiagnosed, stage, fail_on_call=4))
    assert incident.origin is None
    assert "broken on replay" in incident.origin_reason


def origins_of(bad_steps, steps, **settings):
    engine = make_engine(make_config(), **settings)
    for step in range(1, steps + 1):
        train_step(engine, step, bad_gradient(engine, ranks=(1,) if step in bad_steps else ()))
    return [incident.origin_reason for incident in engine.ds_guard.incidents]


def test_diagnosis_is_rate_limited(two_ranks):
    limited = "diagnosis is rate-limited; see the earlier incidents"
    assert two_ranks.run(origins_of, (1, 2, 3), 3)[0] == [None, limited, limited]
    assert two_ranks.run(origins_of, range(1, 15, 2), 14)[0] == [None] * 5 + [limited] * 2


def test_inputs_past_the_cap_are_not_held(two_ranks):
    (reason,) = same_on_all(two_ranks.run(origins_of, (1,), 1, max_held_bytes=100))
    assert "larger than max_held_bytes" in reason


class DropsOut(Net):
    def forward(self, x):
        return self.last(self.first(x) / nn.functional.dropout(x.new_ones(4, 1), 0.5))


def rows_that_dropout_hit():
    engine = make_engine(make_config("fp32", 2), DropsOut)
    torch.manual_seed(3)
    ones = torch.ones(4, 1, device=engine.device)
    dropped = (nn.functional.dropout(ones, 0.5) == 0).flatten().nonzero().flatten().tolist()
    torch.manual_seed(3)
    batch = make_batch(engine, 0)
    loss = mean_square(engine(batch))
    engine.backward(loss)
    torch.rand(100, device=engine.device)
    engine.step()
    return dropped, engine.ds_guard.incidents[0]


def test_replay_uses_the_random_state_of_the_fault(two_ranks):
    dropped, incident = two_ranks.run(rows_that_dropout_hit)[0]
    assert 0 < len(dropped) < 4
    assert (incident.origin.phase, incident.origin.module, incident.samples) == ("forward", "", dropped)


def _padded(lse):
    return nn.functional.pad(lse, (0, 3), value=math.inf)


class PaddingFunction(torch.autograd.Function):
    """Keeps a log-sum-exp that is padded with +inf, as the memory-efficient attention kernel does."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(_padded(x.logsumexp(-1)))
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        (lse,) = ctx.saved_tensors
        return (nn.functional.pad(gradient, (0, 0, 0, 3)) / (1 + lse.square())[:, None])[:-3]


def padding_operator():
    """The same as one opaque operation in each direction."""
    if not hasattr(torch.ops.tests, "attend"):
        forward = torch.library.custom_op(
            "tests::attend",
            lambda x: (x.tanh(), _padded(x.logsumexp(-1))),
            mutates_args=(),
            schema="(Tensor x) -> (Tensor, Tensor)",
        )
        backward = torch.library.custom_op(
            "tests::attend_backward",
            lambda g, lse: g / lse[:-3, None],
            mutates_args=(),
            schema="(Tensor g, Tensor lse) -> Tensor",
        )
        forward.register_autograd(
            lambda ctx, gradient, _: backward(gradient, *ctx.saved_tensors),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
        )
    return lambda x: torch.ops.tests.attend(x)[0]


def fault_after_padded_attention(is_opaque, phase):
    def build():
        model = Block(phase)
        model.first = nn.Sequential(
            model.first, Formula(padding_operator() if is_opaque else PaddingFunction.apply)
        )
        return model

    return origins(train(make_engine(make_config(), build), 2, (2,)))


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_padding_that_a_healthy_kernel_makes_is_not_blamed(one_rank, is_opaque, phase):
    assert one_rank.run(fault_after_padded_attention, is_opaque, phase) == [[(phase, "fragile", [2])]]


class DrawsOnTheHost(Net):
    def forward(self, x):
        self.bad_row = self.draw()
        return super().forward(x) / (torch.arange(4, device=x.device) != self.bad_row)[:, None]


def row_that_a_host_generator_hit(generator):
    engine = make_engine(make_config(), DrawsOnTheHost)
    draw = {"python": random.random, "numpy": numpy.random.rand}[generator]
    for step in range(12):
        engine.module.draw = lambda step=step: int(4 * draw()) + 4 * (step < 11)
        train_step(engine, step)
    return engine.ds_guard.incidents[0].samples == [engine.module.bad_row]


@pytest.mark.parametrize("generator", ["python", "numpy"])
def test_replay_uses_the_host_generators_of_a_model_that_draws_from_them(one_rank, generator):
    assert all(one_rank.run(row_that_a_host_generator_hit, generator) == [True] for _ in range(4))


class Recurrent(Block):
    def __init__(self):
        super().__init__()
        self.hidden = torch.zeros(4, 8, device=DEVICE)

    def forward(self, x):
        output = self.last(self.fragile(self.first(x.clamp(max=1) + self.hidden), x))
        self.hidden = output.detach().tanh()
        return output


class Conditional(Block):
    def forward(self, x):
        return super().forward(x) + torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


class Routing(Block):
    def forward(self, x):
        self.auxiliary = self.fragile(self.first(x), x).mean()
        return self.last(x.clamp(max=1))


class Distributed(Block):
    def forward(self, x):
        normal = torch.distributions.Normal(super().forward(x), 1, validate_args=False)
        return torch.distributions.Independent(normal, 1, validate_args=False)


class OnlyInTraining(Block):
    def forward(self, x):
        return super().forward(x if self.training else x.clamp(max=1))


def then_in_eval_mode(engine, batch):
    engine.train()
    loss = mean_square(engine(batch))
    engine.eval()
    return loss


UNUSUAL = {
    "hidden state": (Recurrent, plain_loss),
    "torch.cond": (Conditional, plain_loss),
    "auxiliary loss": (Routing, lambda engine, batch: plain_loss(engine, batch) + engine.module.auxiliary),
    "distribution": (Distributed, lambda engine, batch: -engine(batch).log_prob(batch.tanh()).mean()),
    "mode changed": (OnlyInTraining, then_in_eval_mode),
}


def first_origin(name):
    model, loss_of = UNUSUAL[name]
    return origins(train(make_engine(make_config(), model), 2, (2,), loss_of))


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_models_get_the_right_origin_at_once(one_rank, name):
    assert one_rank.run(first_origin, name) == [[("forward", "fragile", [2])]]


class TakesAnArray(Net):
    def forward(self, array):
        return super().forward(torch.from_numpy(array).to(DEVICE))


def origin_in_an_array():
    engine = make_engine(make_config(), TakesAnArray)
    engine.backward(mean_square(engine(nan_batch(engine, 0, True).numpy(force=True))))
    engine.step()
    return origins(engine)


def test_nan_in_a_numpy_input(one_rank):
    assert one_rank.run(origin_in_an_array) == [[("input", None, [2])]]
