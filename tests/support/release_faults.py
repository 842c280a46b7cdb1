"""Runs that show whether the imported DeepSpeed has a fault of the table of conflicts. They run on ranks."""

import contextlib
import functools

from tests.support.cpu import prepare_deepspeed


def _engine(model, **config):
    import torch

    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1)
    config |= {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
    config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    config["zero_optimization"] = {"reduce_bucket_size": 1000, **config["zero_optimization"]}
    return prepare_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]


def _zero_weights():
    import torch

    model = torch.nn.Linear(8, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


def _backward(engine, value):
    import torch

    engine.backward(
        engine(torch.full((1, 8), value, dtype=engine.module.weight.dtype, device=engine.device)).sum()
    )


def _step(engine):
    import torch

    with torch.no_grad():  # 0.18.9 needs it on two CPU ranks
        engine.step()


def update_is_right(config):
    """Whether one SGD step follows the mean gradient, where each rank's differs."""
    import torch

    engine = _engine(_zero_weights(), **config)
    for _ in range(engine.gradient_accumulation_steps()):
        _backward(engine, 1.0 + 2 * torch.distributed.get_rank())
        _step(engine)
    return bool(((engine.module.weight.float() + torch.distributed.get_world_size()).abs() < 0.05).all())


def sums_several_backward_passes(config):
    """Whether a step that the loop delimits by hand gets the gradients of all its passes."""
    engine = _engine(_zero_weights(), **config)
    for number in range(3):
        engine.set_gradient_accumulation_boundary(number == 2)
        _backward(engine, 1.0)
    _step(engine)
    return bool(((engine.module.weight.float() + 3).abs() < 0.05).all())


def _checkpointed_model(frozen, reentrant):
    import torch
    from torch.utils.checkpoint import checkpoint

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.base, self.adapter = (
                torch.nn.RMSNorm(8),
                *(torch.nn.Linear(8, 8) for _ in range(2)),
            )
            self.norm.requires_grad_(not frozen)
            self.base.requires_grad_(not frozen)

        def forward(self, hidden):
            hidden = self.norm(hidden)
            return self.base(hidden) + self.adapter(hidden)

    class Model(torch.nn.ModuleList):
        def forward(self, hidden):
            for block in self:
                hidden = checkpoint(block, hidden, use_reentrant=reentrant)
            return hidden.sum()

    return Model(Block() for _ in range(6))


def gathered_blocks_in_backward(frozen, reentrant):
    """How many of six checkpointed blocks are gathered when backward reaches the first, or the error."""
    import torch

    model = _checkpointed_model(frozen, reentrant)
    weights = [block.base.weight for block in model]  # later, the look-up itself would gather them
    sizes = ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
    engine = _engine(model, zero_optimization={"stage": 3, **{f"stage3_{name}": 0 for name in sizes}})
    counts = []
    model[0].adapter.register_forward_pre_hook(
        lambda *_: counts.append(sum(weight.numel() > 0 for weight in weights))
    )
    try:
        for _ in range(2):
            engine.backward(engine(torch.ones(1, 8, device=engine.device, requires_grad=True)))
            _step(engine)
    except torch.utils.checkpoint.CheckpointError as error:
        return str(error)
    return max(counts)


def warnings_under_frontends():
    """What the check logs for the configs that Lightning and TRL build, and for copies given by hand."""
    import copy
    import types
    from unittest import mock

    from pytorch_lightning.strategies import DeepSpeedStrategy
    from trl.models.utils import prepare_deepspeed as prepare_reference_model

    from ds_guard.runtime import preflight

    deepspeed, calls, logged = prepare_deepspeed(), [], {}

    class StopError(Exception):
        pass

    def check(name, arguments):
        with mock.patch.object(preflight.logger, "warning") as warning:
            preflight.check(arguments, None, may_refuse=False)
        logged[name] = [str(call.args[1]) for call in warning.call_args_list]

    def record(name, start):
        def initialize(**arguments):
            check(name, arguments)
            calls.append((f"{name} by hand", arguments))
            raise StopError

        with mock.patch.object(deepspeed, "initialize", initialize), contextlib.suppress(StopError):
            start()

    model = _zero_weights()
    model.config = types.SimpleNamespace(hidden_size=8)
    for stage in (2, 3):
        zero = {"stage": stage, "offload_param": {"device": "cpu"}}
        config = {"train_micro_batch_size_per_gpu": 1, "fp16": {"enabled": True}, "zero_optimization": zero}
        plugin = types.SimpleNamespace(deepspeed_config=copy.deepcopy(config))
        accelerator = types.SimpleNamespace(state=types.SimpleNamespace(deepspeed_plugin=plugin))
        record(f"trl {stage}", functools.partial(prepare_reference_model, model, accelerator))
    # Lightning writes aio.thread_count, which DeepSpeed no longer reads. That matters only with NVMe.
    offload = {"offload_optimizer": True, "offload_optimizer_device": "nvme", "thread_count": 4}
    strategy = DeepSpeedStrategy(
        stage=3, logging_batch_size_per_gpu=1, parallel_devices=[model.weight.device], **offload
    )
    with mock.patch.object(DeepSpeedStrategy, "root_device", model.weight.device):
        record("lightning", functools.partial(strategy._setup_model_and_optimizer, model, object()))
    for name, arguments in calls:
        check(name, arguments)
    return logged


def conflicts_at_initialize(config, releases):
    """What the check logs for a checkpointed LoRA model, if these releases were imported."""
    from unittest import mock

    import peft
    import transformers

    from ds_guard.knowledge.versions import Versions
    from ds_guard.runtime import preflight

    prepare_deepspeed()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=2))
    imported = {name: Versions.exactly(version) for name, version in releases.items()}
    with (
        mock.patch.object(preflight.deepspeed, "__version__", releases["deepspeed"]),
        mock.patch.object(preflight, "imported_releases", lambda: imported),
        mock.patch.object(preflight.logger, "warning") as warning,
    ):
        preflight.check({"config": config, "optimizer": object(), "model": model}, None)
    return [str(call.args[1]) for call in warning.call_args_list]
