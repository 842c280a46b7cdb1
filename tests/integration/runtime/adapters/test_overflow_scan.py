"""The guard answers for DeepSpeed's overflow scan exactly where it knows the answer."""

import collections
import contextlib
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.training import RELEASE, bad_gradient, make_config, make_engine, train_step
from tests.support.twins import outcome

pytestmark = pytest.mark.core


@contextlib.contextmanager
def counting_scans():
    """Through the profile hook, because a patched scan is one that the guard leaves alone."""
    calls = collections.Counter()
    sys.setprofile(lambda frame, event, _: calls.update([frame.f_code.co_name] if event == "call" else []))
    try:
        yield calls
    finally:
        sys.setprofile(None)


def scans_and_outcome(config, guarded, **settings):
    engine, scanned = make_engine(config, guarded=guarded, **settings), []
    for step in range(7):
        with counting_scans() as calls:
            train_step(engine, step, bad_gradient(engine, ranks=(0, 1) if step == 2 else ()))
        scanned.append(calls["has_overflow"] > 0)
    return scanned, outcome(engine)


@pytest.mark.parametrize("policy", ["skip", "warn"])
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_only_a_bad_step_is_scanned_and_the_results_are_the_same(two_ranks, stage, policy):
    config = make_config("fp16", stage)
    config["fp16"] |= {"loss_scale_window": 2, "hysteresis": 1}
    if stage == 1 and RELEASE[:2] == (0, 17):
        pytest.skip("without the guard, this release's ranks disagree on an overflow")
    guarded = two_ranks.run(scans_and_outcome, config, True, on_nonfinite=policy)
    for (scanned, ours), (always, theirs) in zip(
        guarded, two_ranks.run(scans_and_outcome, config, False), strict=True
    ):
        assert (scanned[:2] + scanned[3:], always) == ([False] * 6, [True] * 7)
        assert scanned[2] or policy == "skip"
        assert ours == theirs


def steps_with_a_stricter_scan(stage, place):
    engine = make_engine(make_config("fp16", stage), on_nonfinite="warn")
    owner = getattr(engine.optimizer, "overflow_checker", engine.optimizer)
    original = owner._has_inf_or_nan

    def stricter(values, *rest):
        return (values.abs().max() > 500).logical_or(torch.as_tensor(original(values, *rest)))

    train_step(engine, 0)
    target, scan = (owner, stricter) if place == "instance" else (type(owner), staticmethod(stricter))
    with (
        mock.patch.object(target, "_has_inf_or_nan", scan)
        if dist.get_rank() == 0
        else contextlib.nullcontext()
    ):
        train_step(engine, 1, bad_gradient(engine, "first.weight", (0, 1), (1000.0,)))
    return engine.was_step_applied()


@pytest.mark.parametrize("place", ["instance", "class"])
def test_a_scan_that_one_rank_has_replaced_runs_on_all(two_ranks, place):
    assert two_ranks.run(steps_with_a_stricter_scan, 2, place, timeout=60) == [False, False]


def test_the_same_without_zero(one_rank):
    assert one_rank.run(steps_with_a_stricter_scan, 0, "instance") == [False]
