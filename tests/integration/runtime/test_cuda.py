"""The accelerator path on a real GPU. Everything here is skipped without one."""

import contextlib
import warnings

import pytest
import torch

from tests.integration.runtime.adapters.test_modes import check_incident, skip_one_step
from tests.support.ranks import Ranks
from tests.support.training import make_batch, make_config, make_engine, mean_square, same_on_all

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(scope="module")
def gpus():
    with contextlib.closing(Ranks(min(2, torch.cuda.device_count()), "cuda")) as ranks:
        yield ranks


@pytest.mark.parametrize(
    ("stage", "offload"), [(0, False), (1, False), (2, False), (2, True), (3, False), (3, True)]
)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "autocast-bf16"])
def test_bad_gradient_is_named_and_skipped(gpus, precision, stage, offload):
    faulty = (gpus.size - 1,)
    incident, _ = same_on_all(
        gpus.run(skip_one_step, make_config(precision, stage, 2, offload), 2, ranks=faulty)
    )
    check_incident(incident, precision, faulty)
    assert incident.counts_from == ("reduced gradient" if precision == "fp16" else "replay")


def syncs_in_a_healthy_step(config, guarded):
    engine = make_engine(config, guarded=guarded)
    batch = make_batch(engine, 0)
    for mode in ("default", "default", "default", "warn"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(mode)
            engine.backward(mean_square(engine(batch)))
            engine.step()
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_at_most_one_more_host_sync_a_step(gpus, stage):
    guarded, bare = (
        gpus.run(syncs_in_a_healthy_step, make_config("bf16", stage), on)[0] for on in (True, False)
    )
    # Below ZeRO-3 the guard's sync replaces those of DeepSpeed's overflow scan.
    assert guarded - bare == 1 if stage == 3 else 0 < guarded <= bare
