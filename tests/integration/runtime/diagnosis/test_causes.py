"""An incident states its cause as typed values, which the hint and the supervisor go by."""

import math

import pytest
from torch import nn

from ds_guard.events.incident import NonFinite, NoOrigin
from ds_guard.events.reader import read_events
from tests.support.training import WIDTH, make_batch, make_config, make_engine

FORMULAS = {
    "nan in forward": lambda x: (x - 100).sqrt(),
    "inf in forward": lambda x: (x + 1000).exp(),
    "inf in backward": lambda x: (x - x.detach()).sqrt(),
}


class Faulty(nn.Module):
    formula = None

    def forward(self, x):
        return FORMULAS[self.formula](x) if self.formula in FORMULAS else x


def build():
    return nn.Sequential(nn.Linear(WIDTH, 4), Faulty())


def incidents_of(fault, run_dir, **settings):
    engine = make_engine(make_config(), build, run_dir=run_dir, **settings)
    engine.module[1].formula = fault
    value = math.nan if fault.startswith("nan") else math.inf
    for step in range(2):
        batch = make_batch(engine, step)
        if fault.endswith("input"):
            batch[0, 0] = value
        output = engine(batch)
        if fault == "a passing fault":
            hook = engine.module[0].weight.register_hook(lambda gradient: gradient * math.nan)
        engine.backward(output.sum() + (value if fault.endswith("loss") else 0))
        if fault == "a passing fault":
            hook.remove()
        engine.step()
    return [event.incident for event in read_events(run_dir) if event.type == "incident"]


@pytest.mark.parametrize("settings", [{}, {"max_held_bytes": 0}], ids=["replay", "real pass"])
@pytest.mark.parametrize("fault", [*FORMULAS, "nan in loss", "inf in loss", "nan in input", "inf in input"])
def test_the_recorded_origin_says_which_value_arose(one_rank, tmp_path, fault, settings):
    (incidents,) = one_rank.run(incidents_of, fault, tmp_path, **settings)
    origin = next(incident.origin for incident in incidents if incident.origin)
    value, _, phase = fault.split()
    assert origin.phase == phase
    assert origin.value is NonFinite(value)
    if fault in FORMULAS and not settings:
        assert origin.source.startswith("test_causes.py:")


def test_the_hint_follows_from_why_there_is_no_origin(one_rank, tmp_path):
    ((first, second),) = one_rank.run(incidents_of, "a passing fault", tmp_path)
    assert first.no_origin is NoOrigin.NOT_REPRODUCIBLE
    assert "test that device" in first.hint
    assert second.no_origin is NoOrigin.RATE_LIMITED
    assert "the last incident with an origin" in second.hint
