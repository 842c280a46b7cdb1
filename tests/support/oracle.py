"""What real DeepSpeed does with a config. These functions run on ranks."""

import copy
import gc
import logging
import tempfile
import traceback
from pathlib import Path

from tests.support.cpu import prepare_deepspeed

STEPS = 3


def deepspeed_version():
    return prepare_deepspeed().__version__


def config_refusals(configs):
    """For each config, why DeepSpeedConfig refuses it, or None."""
    prepare_deepspeed()
    from deepspeed.runtime.config import DeepSpeedConfig

    def refusal(config):
        try:
            DeepSpeedConfig(copy.deepcopy(config))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    logging.disable(logging.CRITICAL)
    try:
        return [refusal(config) for config in configs]
    finally:
        logging.disable(logging.NOTSET)


def tiny_model():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def with_small_buckets(config):
    """The default buckets take gigabytes, whatever the model's size."""
    config = copy.deepcopy(config)
    if isinstance(config, dict) and isinstance(config.get("zero_optimization"), dict):
        zero = config["zero_optimization"]
        size = zero.get("reduce_bucket_size", 1e9)
        if isinstance(size, (int, float)) and size > 1000 and size == int(size):
            zero["reduce_bucket_size"] = 1000
    return config


def failure(config, initialize=None, own_optimizer=False):
    """Why a config or a file's path does not train for a few steps, or None.

    The script brings an optimizer when the config names none, as real scripts do, or if told to.
    """
    import torch

    deepspeed = prepare_deepspeed()
    model = tiny_model()
    named = isinstance(config, dict) and isinstance(config.get("optimizer"), dict)
    named = named and config["optimizer"].get("type") is not None
    optimizer = None if named and not own_optimizer else torch.optim.AdamW(model.parameters(), lr=1e-3)
    level = deepspeed.utils.logger.level
    try:
        engine, *_ = (initialize or deepspeed.initialize)(
            model=model, optimizer=optimizer, config=with_small_buckets(config)
        )
        dtype = next(engine.module.parameters()).dtype
        for _ in range(STEPS * max(1, int(engine.gradient_accumulation_steps()))):
            loss = engine(torch.randn(2, 8).to(engine.device, dtype)).float().square().mean()
            engine.backward(loss * 1e-2)
            with torch.no_grad():
                engine.step()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        _forget_groups(deepspeed)
        deepspeed.utils.logger.setLevel(level)
    return None


def failures(configs):
    import torch

    prepare_deepspeed()
    logging.disable(logging.CRITICAL)
    gc.freeze()  # each initialize collects garbage, which would otherwise walk all of torch
    try:
        with torch._dynamo.config.patch(disable=True):  # Muon would be compiled
            return [failure(config) for config in configs]
    finally:
        gc.unfreeze()
        logging.disable(logging.NOTSET)


def guarded_failure(config):
    import ds_guard

    return failure(config, ds_guard.initialize)


def text_failure(text):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "ds.json"
        path.write_text(text)
        return failure(str(path))


def _forget_groups(deepspeed):
    """DeepSpeed keeps a config's process groups in globals, where the next config would find them."""
    groups = deepspeed.utils.groups
    groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None
    groups.mesh_device = None
    groups.mpu = None


def _linear_engine(config):
    import torch

    model = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, **config}
    engine, *_ = prepare_deepspeed().initialize(
        model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=with_small_buckets(config)
    )
    return engine


def _output_after(engine, gradients):
    """The mean weight, after micro-batches that give each weight these gradients."""
    import torch

    ones = torch.ones(1, 4).to(engine.device, next(engine.module.parameters()).dtype)
    for gradient in gradients:
        engine.backward(engine(ones).float().sum() * gradient)
        with torch.no_grad():
            engine.step()
    with torch.no_grad():
        return engine(ones).item() / 4


def update_ratio(config):
    """The size of two plain SGD updates, as a share of the right size."""
    engine = _linear_engine({"gradient_clipping": 0, **config})
    return -_output_after(engine, [1] * 2 * engine.gradient_accumulation_steps()) / 2


def survives_nan(config):
    """Whether the weights are still finite after a NaN gradient."""
    try:
        return _output_after(_linear_engine(config), [float("nan")]) == 0
    except AssertionError:
        # The bf16 optimizer of some releases stops at a NaN norm.
        if "assert all_groups_norm > 0" not in traceback.format_exc():
            raise
        return False


def resumes_with_its_weights(config, directory):
    """Whether a fresh engine that loads a checkpoint gives the output of the engine that saved it."""
    try:
        saved, fresh = _linear_engine(config), _linear_engine(config)
        output = _output_after(saved, [1])
        assert output != 0
        saved.save_checkpoint(directory)
        fresh.load_checkpoint(directory)
        return _output_after(fresh, []) == output
    finally:
        _forget_groups(prepare_deepspeed())
