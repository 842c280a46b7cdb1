"""What a healthy step may cost: one collective, one host sync, and no copy of a gradient."""

import collections
import contextlib
import gc
import weakref

import pytest
import torch
from torch.profiler import profile

from tests.integration.runtime.observation.test_inputs import features
from tests.support.training import Net, make_batch, make_config, make_engine, mean_square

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
            if name == "cpu":
                fetched.add(tensor.untyped_storage().data_ptr())
                kept.append(tensor)
            return original(tensor, *args, **kwargs)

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
    for ours, theirs in zip(guarded, bare, strict=True):
        assert theirs["collectives"] > 0
        assert {name: ours[name] - theirs[name] for name in ours} == {"collectives": 1, "syncs": 1}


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


@pytest.mark.parametrize("deferred", [None, True])
def test_no_gradient_is_kept(two_ranks, deferred):
    assert two_ranks.run(gradients_alive_after_backward, deferred) == [(True, True)] * 2
