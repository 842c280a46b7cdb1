"""One rank's bad gradient in every precision and ZeRO stage: named, skipped, and gone without trace."""

import math

import pytest

from tests.support.ranks import Ranks
from tests.support.training import (
    PRECISIONS,
    RELEASE,
    assert_same_state,
    bad_gradient,
    clears_gradients,
    is_finite,
    make_config,
    make_engine,
    same_on_all,
    train_step,
    training_state,
)

pytestmark = pytest.mark.core
MODES = [
    (precision, stage, offload)
    for precision in PRECISIONS
    for stage, offload in [(0, False), (1, False), (2, False), (3, False), (2, True), (3, True)]
    if not (precision == "bf16-accumulate-fp32" and stage == 0)
]


def loss_scale(engine):
    scaler = vars(engine).get("torch_autocast_z0_gradscaler") or getattr(
        engine.optimizer, "torch_autocast_gradscaler", None
    )
    if scaler:
        return scaler.get_scale()
    optimizer = engine.optimizer
    return getattr(getattr(optimizer, "loss_scale_config", optimizer), "cur_scale", 1)


def skip_one_step(config, micro_batch, deferred=None, direct=False, ranks=(1,)):
    engine = make_engine(config, deferred=deferred)
    reference = make_engine(config, guarded=False)
    for seed in range(4):
        train_step(engine, seed, direct=direct)
        train_step(reference, seed, direct=direct)
    before = training_state(engine)
    assert_same_state(before, training_state(reference))
    earlier = len(engine.ds_guard.incidents), engine.skipped_steps

    scale = loss_scale(engine)
    fault = bad_gradient(engine, ranks=ranks, values=(math.inf, math.nan, math.nan, -64.0), fill=1.0)
    train_step(engine, 9, fault, micro_batch, direct=direct)
    assert_same_state(before, training_state(engine))
    assert not engine.was_step_applied()
    assert (engine.global_steps, engine.skipped_steps) == (5, earlier[1] + 1)

    # With the scale unchanged, the run must be the one that never saw the bad batch.
    comparable = loss_scale(engine) == scale and clears_gradients(engine)
    for seed in (4, 5):
        train_step(engine, seed, direct=direct)
        train_step(reference, seed, direct=direct)
    assert engine.was_step_applied()
    assert is_finite(training_state(engine))
    if comparable:
        assert_same_state(training_state(engine), training_state(reference))
    assert not engine.ds_guard.recorder.told
    (incident,) = engine.ds_guard.incidents[earlier[0] :]
    return incident, scale


def local_absmax(precision, stage, scale):
    never_scaled = precision.startswith("fp16") and stage == 0 and RELEASE >= (0, 18, 3)
    return 64 / (1 if never_scaled else scale)


def check_incident(incident, precision, ranks=(1,)):
    assert (incident.step, incident.action, incident.ranks) == (5, "skipped", list(ranks))
    searches_scale = incident.loss_scale is not None and precision in ("fp16", "autocast-fp16")
    assert searches_scale or precision != "fp16"
    assert incident.kind == ("overflow" if searches_scale else "gradient")
    assert [(t.name, t.rank, t.numel) for t in incident.tensors] == [("middle.weight", r, 64) for r in ranks]


@pytest.mark.parametrize("accumulation", [pytest.param(1, marks=pytest.mark.extended), 3])
@pytest.mark.parametrize(("precision", "stage", "offload"), MODES)
def test_bad_gradient_is_named_and_skipped(two_ranks, precision, stage, offload, accumulation):
    if precision.startswith("autocast") and RELEASE < (0, 17, 2):
        pytest.skip("DeepSpeed has no torch_autocast yet")
    config = make_config(precision, stage, accumulation, offload)
    micro_batch = 1 + stage % accumulation
    incident, scale = same_on_all(two_ranks.run(skip_one_step, config, micro_batch))

    check_incident(incident, precision)
    (tensor,) = incident.tensors
    assert (tensor.nan, tensor.inf) == (2, 1)
    assert incident.counts_from == ("replay" if incident.kind == "gradient" else "reduced gradient")
    if incident.kind == "gradient":
        assert tensor.finite_absmax == local_absmax(precision, stage, scale)
        origin = incident.origin
        assert (origin.phase, origin.module, origin.rank) == ("backward", "middle", 1)
        assert origin.micro_batch == micro_batch


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_cpu_kernel_counts_in_the_hook(two_ranks, precision, stage):
    config = make_config(precision, stage, accumulation=2)
    incident, scale = same_on_all(two_ranks.run(skip_one_step, config, 2, deferred=False))

    check_incident(incident, precision)
    (tensor,) = incident.tensors
    assert (incident.counts_from, tensor.nan, tensor.inf) == ("hook", 2, 1)
    assert tensor.finite_absmax == local_absmax(precision, stage, scale)


@pytest.mark.skipif(RELEASE < (0, 18, 3), reason="DeepSpeed does not support it yet")
@pytest.mark.parametrize(("precision", "stage"), [("fp32", 1), ("bf16", 2), ("fp16", 2), ("fp32", 3)])
def test_direct_backward(two_ranks, precision, stage):
    config = make_config(precision, stage, accumulation=2)
    incident, _ = same_on_all(two_ranks.run(skip_one_step, config, 2, direct=True))

    check_incident(incident, precision)
    assert math.isfinite(incident.loss)
    assert precision == "fp16" or incident.origin.micro_batch == 2


def scales_through_overflows(config, guarded):
    engine = make_engine(config, guarded=guarded)
    scales = []
    for seed in range(8):
        train_step(engine, seed, bad_gradient(engine, ranks=(0, 1) if seed in (1, 2, 3, 6) else ()))
        scales.append((loss_scale(engine), engine.skipped_steps))
    return scales


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_scale_backs_off_as_without_the_guard(two_ranks, stage):
    if stage == 1 and RELEASE[:2] == (0, 17):
        pytest.skip("without the guard, this release's ranks disagree on an overflow")
    config = make_config("fp16", stage)
    config["fp16"]["loss_scale_window"] = 2
    guarded = two_ranks.run(scales_through_overflows, config, True)
    assert guarded == two_ranks.run(scales_through_overflows, config, False)
    assert min(guarded[0])[0] < 128


@pytest.mark.parametrize("stage", [2, 3])
def test_four_ranks(four_ranks, stage):
    results = four_ranks.run(skip_one_step, make_config("bf16", stage, 2), 1, ranks=(1, 3), timeout=240)
    check_incident(same_on_all(results)[0], "bf16", ranks=(1, 3))


@pytest.fixture(scope="module")
def four_ranks():
    ranks = Ranks(4)
    yield ranks
    ranks.close()
