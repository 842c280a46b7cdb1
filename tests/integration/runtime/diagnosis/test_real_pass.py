"""Where no replay is possible, a repeated fault is found in the real pass, which is left as it is."""

import pytest
import torch

from benchmarks.planted_faults import BY_NAME, step_through
from ds_guard.runtime.diagnosis.real_pass import TRACED_STEPS
from tests.support.training import make_config, make_engine, same_on_all
from tests.support.twins import Block, origins, outcome, plain_loss, train

NO_REPLAY = {"max_held_bytes": 0, "sanitize_inputs": False}


def plant_twice(name, stage, reentrant):
    fault, engines = BY_NAME[name], []
    for diagnose in (True, False):
        config = make_config(fault.precision, stage, accumulation=2)
        engines.append(
            engine := make_engine(config, lambda: fault.build(reentrant), diagnose=diagnose, **NO_REPLAY)
        )
        for step in range(4):
            step_through(engine, fault, is_faulty=step % 2 == 0)
    assert outcome(engines[0]) == outcome(engines[1])
    return engines[0].ds_guard.incidents


@pytest.mark.parametrize(
    ("name", "stage", "reentrant"),
    [
        *((name, 2, None) for name in BY_NAME if name != "corrupt weight"),
        ("square root at zero", 3, True),
        ("square root at zero", 0, False),
        ("norm without epsilon", 3, False),
        ("norm without epsilon", 2, True),
    ],
)
def test_planted_fault_is_found_when_it_repeats(two_ranks, name, stage, reentrant):
    first, second = same_on_all(two_ranks.run(plant_twice, name, stage, reentrant))
    assert first.origin is None
    assert first.origin_reason.endswith("the real passes are traced, should it repeat")
    fault, origin = BY_NAME[name], second.origin
    expected = ("forward", "model.layers.1.self_attn.v_proj", [2]) if fault.phase is None else None
    assert (origin.phase, origin.module, second.samples) == (
        expected or (fault.phase, fault.module, fault.samples)
    )
    assert (origin.rank, origin.micro_batch) == (1, 2)


def origins_far_apart():
    bad_steps = (1, 1 + TRACED_STEPS, 3 + TRACED_STEPS)
    engine = train(make_engine(make_config(), Block, **NO_REPLAY), bad_steps[-1] - 1, bad_steps)
    is_watched = any(module._compiled_call_impl for module in engine.module.modules())
    return origins(train(engine, 2, (1, 2))), is_watched


def test_tracing_ends_by_itself(one_rank):
    found = ("forward", "fragile", [2])
    assert one_rank.run(origins_far_apart) == [([None, found, None, found], False)]


class Repairing(Block):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Sequential(self.first, torch.nn.Threshold(0, torch.nan))

    def forward(self, x):
        return self.last(self.fragile(self.first(x).nan_to_num(), x))


def origins_beside_a_repaired_value():
    return origins(train(make_engine(make_config(), Repairing, **NO_REPLAY), 2, (1, 2)))


def test_a_value_that_the_model_repairs_is_not_blamed(one_rank):
    assert one_rank.run(origins_beside_a_repaired_value) == [[None, ("forward", "fragile", [2])]]


class Logarithm(torch.nn.Module):
    def forward(self, hidden, x):
        return hidden + (x[:, :1] < 50).float().log()


class Auxiliary(Block):
    def forward(self, x):
        self.auxiliary = self.fragile(self.first(x), x).mean()
        return self.last(x.clamp(max=1))


def traced_origins(case):
    def with_logarithm():
        model = Block()
        model.fragile = Logarithm()
        return model

    if case == "logarithm":
        return origins(train(make_engine(make_config(), with_logarithm, **NO_REPLAY), 2, (1, 2)))
    engine = make_engine(make_config(), lambda: Auxiliary("backward"), **NO_REPLAY)
    return origins(
        train(engine, 2, (1, 2), lambda _, batch: plain_loss(engine, batch) + engine.module.auxiliary)
    )


@pytest.mark.parametrize(("case", "phase"), [("logarithm", "forward"), ("auxiliary loss", "backward")])
def test_the_module_after_the_fault_is_not_blamed(one_rank, case, phase):
    assert one_rank.run(traced_origins, case) == [[None, (phase, "fragile", [2])]]


def origins_of_a_rare_fault():
    return origins(train(make_engine(make_config(), Block, **NO_REPLAY), 121, (1, 61, 121)))


def test_tracing_lasts_longer_for_a_fault_that_came_too_late(one_rank):
    assert one_rank.run(origins_of_a_rare_fault) == [[None, None, ("forward", "fragile", [2])]]
