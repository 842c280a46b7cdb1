"""Small models, configs and faults for the tests of the guard. All of it runs inside a rank."""

import contextlib
import copy
import importlib.metadata
import logging
import math

import torch
import torch.distributed as dist
from torch import nn

import ds_guard

RELEASE = tuple(int(part) for part in importlib.metadata.version("deepspeed").split("+")[0].split(".")[:3])
WIDTH = 8
PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "bf16-accumulate-fp32": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 7}},
    "fp16-static": {"fp16": {"enabled": True, "loss_scale": 128}},
    "autocast-bf16": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
    "autocast-fp16": {"torch_autocast": {"enabled": True, "dtype": "float16"}},
}


def make_config(precision="fp32", stage=0, accumulation=1, offload=False, **extra):
    zero = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_min_lr": 0.001, "warmup_max_lr": 0.01, "warmup_num_steps": 20},
        },
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        **copy.deepcopy(PRECISIONS[precision]),
        **extra,
    }


class Net(nn.Module):
    """Every size divides by four, since older releases leave the padding of a ZeRO-3 shard random."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.middle = nn.Linear(WIDTH, WIDTH)
        self.last = nn.Linear(WIDTH, 4)

    def forward(self, x):
        return self.last(torch.tanh(self.middle(torch.tanh(self.first(x)))))


def make_engine(config, model=Net, guarded=True, deferred=None, **settings):
    import deepspeed

    torch.manual_seed(0)
    module = model()
    arguments = {"model": module, "model_parameters": [p for p in module.parameters() if p.requires_grad]}
    if guarded and deferred is None:
        engine = ds_guard.initialize(**arguments, config=config, guard=ds_guard.GuardConfig(**settings))[0]
    else:
        engine = deepspeed.initialize(**arguments, config=copy.deepcopy(config))[0]
        if guarded:
            engine.ds_guard = ds_guard.Guard(engine, ds_guard.GuardConfig(**settings), deferred=deferred)
    # Before 0.19, ZeRO-1 and ZeRO-2 gather into a tensor that needs a gradient, which gloo refuses.
    engine.optimizer.step = (
        torch.no_grad()(engine.optimizer.step) if RELEASE < (0, 19) else engine.optimizer.step
    )
    return engine


def clears_gradients(engine):
    """Some releases never do for bf16 without ZeRO, so a skip, which does, changes what follows."""
    return not (
        engine.bfloat16_enabled() and not engine.zero_optimization() and (0, 17, 6) <= RELEASE < (0, 18, 6)
    )


def make_batch(engine, seed, shape=(4, WIDTH)):
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    dtype = (
        torch.half if engine.fp16_enabled() else torch.bfloat16 if engine.bfloat16_enabled() else torch.float
    )
    return torch.randn(shape, generator=generator).to(engine.device, dtype)


def mean_square(output):
    return output.float().square().mean()


def train_step(engine, seed, fault=contextlib.nullcontext, micro_batch=1, loss_of=mean_square, direct=False):
    """One optimizer step. `fault` is a context manager that is entered for one micro-batch."""
    if RELEASE == (0, 17, 6) and engine.zero_optimization_stage() == 2:
        # This release drops all but the last, so a fault in another would not reach the update.
        micro_batch = engine.gradient_accumulation_steps()
    for number in range(1, engine.gradient_accumulation_steps() + 1):
        with fault() if number == micro_batch else contextlib.nullcontext():
            loss = loss_of(engine(make_batch(engine, 10 * seed + number)))
            engine.scale(loss).backward() if direct else engine.backward(loss)
        # A replay happens within the step, and must meet the same fault.
        with fault():
            engine.step()
    return loss.item()


def bad_gradient(engine, name="middle.weight", ranks=(1,), values=(math.inf,), fill=None):
    """On `ranks`, the parameter's gradient starts with `values`; with `fill`, the rest is that."""

    def corrupt(gradient):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        if fill is not None:
            gradient.fill_(fill)
        gradient.view(-1)[: len(values)] = gradient.new_tensor(values)
        return gradient

    @contextlib.contextmanager
    def fault():
        with contextlib.ExitStack() as stack:
            if dist.get_rank() in ranks:
                stack.enter_context(dict(engine.module.named_parameters())[name].register_hook(corrupt))
            yield

    return fault


def training_state(engine):
    """Copies of this rank's weights, buffers, optimizer state and schedule, read without ds_guard."""
    optimizer = inner = engine.optimizer
    while hasattr(inner, "optimizer"):
        inner = inner.optimizer
    tensors = [getattr(p, "ds_tensor", p) for p in engine.module.parameters()]
    tensors += engine.module.buffers()
    for name in (
        "single_partition_of_fp32_groups",
        "fp32_partitioned_groups_flat",
        "fp32_groups_flat_partition",
    ):
        tensors += getattr(optimizer, name, [])
    tensors += [weights for group in getattr(optimizer, "fp32_groups", []) for weights in group]
    tensors += [value for state in inner.state.values() for value in state.values() if torch.is_tensor(value)]
    schedule = engine.lr_scheduler and engine.lr_scheduler.state_dict()
    return [t.detach().clone() for t in tensors], (schedule, [group["lr"] for group in inner.param_groups])


def assert_same_state(left, right):
    assert left[1] == right[1]
    for place, (ours, theirs) in enumerate(zip(left[0], right[0], strict=True)):
        assert torch.equal(ours, theirs), f"tensor {place} differs: {ours} and {theirs}"


def is_finite(state):
    return all(tensor.isfinite().all() for tensor in state[0])


@contextlib.contextmanager
def captured_log():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("ds_guard").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("ds_guard").removeHandler(handler)


def same_on_all(results):
    assert all(repr(result) == repr(results[0]) for result in results)
    return results[0]
