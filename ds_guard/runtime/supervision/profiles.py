"""Makes the recovery profiles hold in a live engine, also after it has loaded a checkpoint."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ds_guard.checkpoints.layout import Checkpoint, read_latest
from ds_guard.events.supervision import Plan
from ds_guard.runtime.adapters import recovery as internals
from ds_guard.runtime.adapters.patching import wrap_method

logger = logging.getLogger("ds_guard")


def recover(engine: Any, plan: Plan) -> None:
    if engine.optimizer is None:
        return
    if limit := plan.overlay.get("gradient_clipping"):
        internals.set_clipping(engine, limit)
        _after_loading(engine, lambda: internals.set_clipping(engine, limit))
    if plan.learning_rate_factor != 1:
        _scale_learning_rate(engine, plan.learning_rate_factor)
    if plan.reset_optimizer:
        _after_loading(engine, lambda: internals.reset_optimizer_state(engine))
    if "bf16" in plan.overlay and engine.bfloat16_enabled():
        internals.find_fp16_shards(engine)
        _load_fp16_checkpoints(engine)
        _cast_inputs(engine, every_float=bool(engine.config.get("fp16", {}).get("auto_cast")))
    elif "bf16" in plan.overlay:
        logger.warning(
            "ds_guard: the bf16 profile needs ds_guard.initialize or install; attach comes too late"
        )


def _after_loading(engine: Any, action: Callable[[], None]) -> None:
    def load_checkpoint(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        action()
        return result

    wrap_method(engine, "load_checkpoint", load_checkpoint)


def _scale_learning_rate(engine: Any, factor: float) -> None:
    """Scales only while the optimizer steps, so any scheduler works and checkpoints never compound it."""
    basic_optimizer = engine.basic_optimizer

    def scaled_step(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        rates = [
            (group, group["lr"]) for group in basic_optimizer.param_groups if group.get("lr") is not None
        ]
        for group, rate in rates:
            group["lr"] = rate * factor
        try:
            return step(*args, **kwargs)
        finally:
            for group, rate in rates:
                group["lr"] = rate

    wrap_method(engine.optimizer, "step", scaled_step)


def _load_fp16_checkpoints(engine: Any) -> None:
    signature = inspect.signature(type(engine).load_checkpoint)

    def load_checkpoint(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(engine, *args, **kwargs)
        scaling = internals.loss_scaling(engine)
        weights_only = not internals.can_load_fp16_optimizer(engine) and _was_saved_in_fp16(
            Path(call.arguments["load_dir"]), call.arguments.get("tag")
        )
        if weights_only:
            logger.warning(
                "ds_guard: this engine cannot load fp16 optimizer state; the optimizer starts afresh"
            )
            call.arguments["load_optimizer_states"] = False
        result = load(*call.args[1:], **call.kwargs)
        if weights_only:
            internals.copy_weights_to_master(engine)
        internals.set_loss_scaling(engine, scaling)  # the checkpoint brought fp16's scaler with it
        return result

    wrap_method(engine, "load_checkpoint", load_checkpoint)


def _was_saved_in_fp16(directory: Path, tag: Any) -> bool:
    config = Checkpoint(directory / str(tag or read_latest(directory))).description.config
    return bool(config and config.get("fp16", {}).get("enabled"))


def _cast_inputs(engine: Any, every_float: bool) -> None:
    """The script still makes fp16 inputs, or relies on fp16's auto_cast, which bf16 does not have."""

    def cast(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            wanted = value.is_floating_point() if every_float else value.dtype == torch.float16
            return value.bfloat16() if wanted else value
        if type(value) in (list, tuple):
            return type(value)(map(cast, value))
        return {key: cast(item) for key, item in value.items()} if type(value) is dict else value

    engine.module.register_forward_pre_hook(
        lambda _module, args, kwargs: (cast(args), cast(kwargs)), with_kwargs=True, prepend=True
    )
