"""The accelerator path on a real GPU. Everything here is skipped without one."""

import contextlib
import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ds_guard.runtime.observation.kernels import FusedKernel
from tests.integration.runtime.adapters.test_modes import check_incident, skip_one_step
from tests.integration.runtime.diagnosis.test_compiled import Stack, each_block
from tests.support.ranks import Ranks
from tests.support.training import (
    make_batch,
    make_config,
    make_engine,
    mean_square,
    same_on_all,
    training_state,
)
from tests.support.twins import Block, origins, outcome, train

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(scope="module")
def gpus():
    with contextlib.closing(Ranks(2, "cuda")) as ranks:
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


def graphed_run(way, diagnose):
    from torch._inductor.cudagraph_trees import get_manager

    torch._dynamo.reset()
    engine = make_engine(make_config("bf16", 2, 2), Stack, diagnose=diagnose)
    if way == "whole":
        engine.module.compile(mode="reduce-overhead")
    else:
        each_block(engine.module, mode="reduce-overhead")

    def loss_of(engine, batch):
        torch.compiler.cudagraph_mark_step_begin()
        return mean_square(engine(batch))

    train(engine, 6, (4,), loss_of)
    graphs = next(get_manager(engine.device.index).graph_counter)
    return (graphs, outcome(engine)), origins(engine)


@pytest.mark.parametrize("way", ["whole", "regional"])
def test_cuda_graphs_run_as_without_diagnosis(gpus, way):
    (ours, found), (plain, _) = (gpus.run(graphed_run, way, on, timeout=300)[0] for on in (True, False))
    assert ours == plain
    assert plain[0] > 0
    assert found == [("forward", "blocks.0.fragile", [2])]


class Attending(Block):
    def __init__(self, backend, phase):
        super().__init__(phase)
        self.backend = getattr(SDPBackend, backend)

    def forward(self, x):
        # No kernel's block size divides 37, so each pads.
        heads = self.first(x).tanh()[:, None, None].repeat(1, 2, 37, 8)
        with sdpa_kernel(self.backend):
            mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.last(self.fragile(mixed[:, 0, -1, :8], x))


def origin_beside_attention(backend, phase):
    return origins(train(make_engine(make_config("bf16", 2), lambda: Attending(backend, phase)), 3, (2,)))


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"])
def test_the_padding_of_fused_attention_is_not_blamed(gpus, backend, phase):
    assert same_on_all(gpus.run(origin_beside_attention, backend, phase)) == [(phase, "fragile", [2])]


def wide_layers():
    return nn.Sequential(nn.Linear(8, 1024), *(nn.Linear(1024, 1024) for _ in range(6)))


def absmax_while_reductions_overlap(stage, contiguous):
    config = make_config("bf16", stage)
    config["zero_optimization"] |= {
        "overlap_comm": True,
        "contiguous_gradients": contiguous,
        "reduce_bucket_size": 2_500_000,
        "allgather_bucket_size": 2_500_000,
    }
    guarded, bare = (make_engine(config, wide_layers, on) for on in (True, False))
    expected = {}
    for name, parameter in bare.module.named_parameters():
        parameter.register_hook(lambda gradient, name=name: expected.update({name: gradient.abs().max()}))
    for _ in range(3):
        train(guarded, 1), train(bare, 1)
        measured = {one.name: one.finite_absmax for one in guarded.ds_guard.gradient_stats()}
        assert measured == {name: value.item() for name, value in expected.items()}
    return all(map(torch.equal, training_state(guarded)[0], training_state(bare)[0]))


@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_local_gradients_are_read_before_another_stream_reduces_them(gpus, stage, contiguous):
    assert gpus.run(absmax_while_reductions_overlap, stage, contiguous) == [True, True]


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("size", [1, 70_001, 2**31 + 70_001])
def test_the_kernel_sees_a_tensor_s_last_value(size, value):
    tensors = [torch.ones(length, dtype=torch.bfloat16, device="cuda") for length in (5, size)]
    tensors[1][-1] = value
    assert FusedKernel().absmax_each(tensors).isfinite().tolist() == [True, False]
    assert not FusedKernel().norm(tensors).isfinite()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_large_tensor_is_measured_without_a_copy(dtype):
    tensors = [torch.full((2**28,), 8.0, dtype=dtype, device="cuda")]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert FusedKernel().absmax_each(tensors).tolist() == [8]
    assert FusedKernel().norm(tensors).item() == pytest.approx(8 * 2**14, rel=0.01)
    assert torch.cuda.max_memory_allocated() - before < 2**22
