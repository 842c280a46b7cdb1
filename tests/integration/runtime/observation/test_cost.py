"""What a healthy step may cost: one collective, one host sync, few operations, and no copy of a gradient."""

import collections
import contextlib
import gc
import math
import weakref

import pytest
import torch
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode

from tests.integration.runtime.observation.test_inputs import features
from tests.support.training import Net, make_batch, make_config, make_engine, mean_square, train_step

HOST_READS = ("cpu", "tolist", "numpy")


class Reader(Net):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(8, affine=False)

    def forward(self, x, hidden_states, loss_mask):
        return super().forward(self.norm(x)) + (hidden_states.mean(-1) * loss_mask).mean()


@contextlib.contextmanager
def counting_host_reads(counts):
    """On a CPU nothing is copied, so these calls are counted by name. What `cpu` returned is free to read."""
    fetched = set()

    def counted(name, original):
        def call(tensor, *args, **kwargs):
            if tensor.untyped_storage().data_ptr() not in fetched:
                counts["syncs"] += 1
            result = original(tensor, *args, **kwargs)
            if name == "cpu":
                fetched.add(result.untyped_storage().data_ptr())
                kept.append(result)
            return result

        return call

    kept = []
    with pytest.MonkeyPatch.context() as patch:
        for name in HOST_READS:
            patch.setattr(torch.Tensor, name, counted(name, getattr(torch.Tensor, name)))
        yield


def count_in_step(config, guarded, run_dir):
    engine = make_engine(
        config, Reader, guarded, deferred=True, run_dir=run_dir, progress_every=1, spike_factor=50
    )
    extra = {name: features(0)[name] for name in ("hidden_states", "loss_mask")}

    def step():
        for seed in range(engine.gradient_accumulation_steps()):
            engine.backward(mean_square(engine(make_batch(engine, seed), **extra)))
            engine.step()

    # Step 21 also samples activations.
    for _ in range(20 if config.get("fp16") else 3):
        step()
    counts = collections.Counter()
    with profile() as trace, counting_host_reads(counts):
        step()
    for event in trace.events():
        counts["collectives"] += event.name.startswith("c10d::")
        counts["syncs"] += event.name in ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal")
    assert engine.was_step_applied()
    return counts


@pytest.mark.parametrize(
    ("precision", "stage"), [("fp32", 0), ("bf16", 1), ("fp16", 2), ("bf16", 3), ("autocast-fp16", 2)]
)
def test_one_collective_and_one_sync_a_step(two_ranks, tmp_path, precision, stage):
    config = make_config(precision, stage, accumulation=2)
    guarded, bare = (two_ranks.run(count_in_step, config, on, tmp_path) for on in (True, False))
    # The scan that the guard answers for has a collective and a sync of its own.
    added = 0 if precision in ("bf16", "fp16") and stage in (1, 2) else 1
    for ours, theirs in zip(guarded, bare, strict=True):
        assert theirs["collectives"] > 0
        assert {name: ours[name] - theirs[name] for name in ours} == {"collectives": added, "syncs": added}


def gradients_alive_after_backward(deferred):
    engine = make_engine(make_config("fp32", 0), deferred=deferred)
    addresses, outputs = [], []
    engine.module.first.bias.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    output = engine(make_batch(engine, 0))
    output.register_hook(lambda gradient: outputs.append(weakref.ref(gradient.untyped_storage())))
    engine.backward(mean_square(output))
    # Autograd copies a gradient that someone still holds, instead of handing it to the parameter.
    handed_over = engine.module.first.bias.grad.data_ptr() == addresses[0]
    engine.step()
    del output
    gc.collect()
    return handed_over, outputs[0]() is None


@pytest.mark.parametrize("deferred", [False, True])
def test_no_gradient_is_kept(two_ranks, deferred):
    assert two_ranks.run(gradients_alive_after_backward, deferred) == [(True, True)] * 2


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count, self.buckets = 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view
        if operation.__name__.startswith("_foreach_norm") and args[1:] == (math.inf,):
            self.buckets.append(sum(tensor.numel() for tensor in args[0]))
        return operation(*args, **(kwargs or {}))


def operations_in_a_step(stage, guarded):
    config = make_config("bf16", stage, accumulation=2)
    config["zero_optimization"]["reduce_bucket_size"] = 1000
    engine = make_engine(
        config, lambda: torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(50)]), guarded
    )
    for seed in range(3):
        with Operations() as operations:
            train_step(engine, seed)
    return operations.count, operations.buckets


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_one_fused_call_a_bucket_and_fewer_operations_than_without_the_guard(one_rank, stage):
    ((ours, buckets),), ((theirs, _),) = (
        one_rank.run(operations_in_a_step, stage, on) for on in (True, False)
    )
    assert (len(buckets), sum(buckets)) == (2 * 4, 2 * 50 * 72)
    assert max(buckets) <= 1000
    assert ours - theirs < (50 if stage == 3 else -1100)


def local_and_true_absmax(stage, contiguous, bucket, deferred):
    config = make_config("fp32", stage)
    config["zero_optimization"] |= {"contiguous_gradients": contiguous, "reduce_bucket_size": bucket}
    engine, truth = make_engine(config, deferred=deferred), {}
    for name, parameter in engine.module.named_parameters():
        parameter.register_hook(lambda gradient, name=name: truth.update({name: gradient.abs().max().item()}))
    train_step(engine, 0)
    return {row.name: row.finite_absmax for row in engine.ds_guard.gradient_stats()}, truth


@pytest.mark.core
@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("bucket", [40, 75, 4096])
@pytest.mark.parametrize(
    ("stage", "contiguous"), [(0, True), (1, False), (2, True), (2, False), (3, True), (3, False)]
)
def test_a_gradient_is_measured_before_a_reduction_overwrites_it(
    two_ranks, stage, contiguous, bucket, deferred
):
    for measured, truth in two_ranks.run(local_and_true_absmax, stage, contiguous, bucket, deferred):
        assert measured == truth
