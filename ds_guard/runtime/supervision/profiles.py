"""Makes the recovery profiles hold in a live engine, also after it has loaded a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ds_guard.checkpoints.layout import Checkpoint, read_latest
from ds_guard.liveness.plan import Plan
from ds_guard.runtime.adapters import recovery as internals
from ds_guard.runtime.adapters.moments import reset_moments
from ds_guard.runtime.callbacks import Callback, CheckpointCall

logger = logging.getLogger("ds_guard")


def profile_callbacks(engine: Any, plan: Plan) -> list[Callback]:
    callbacks: list[Callback] = []
    if limit := plan.overlay.get("gradient_clipping"):
        callbacks.append(TighterClipping(engine, limit))
    if plan.learning_rate_factor != 1:
        callbacks.append(LowerLearningRate(engine, plan.learning_rate_factor))
    if plan.reset_optimizer:
        callbacks.append(OptimizerReset(engine))
    if "bf16" in plan.overlay and engine.bfloat16_enabled():
        callbacks.append(SwitchToBFloat16(engine))
    elif "bf16" in plan.overlay:
        logger.warning(
            "ds_guard: the bf16 profile needs ds_guard.initialize or install; attach comes too late"
        )
    return callbacks


class TighterClipping(Callback):
    """A checkpoint brings its own limit along."""

    def __init__(self, engine: Any, limit: float) -> None:
        self._engine = engine
        self._limit = limit
        internals.set_clipping(engine, limit)

    @contextmanager
    def around_load(self, call: CheckpointCall) -> Iterator[None]:
        yield
        internals.set_clipping(self._engine, self._limit)


class LowerLearningRate(Callback):
    """Scales only while the optimizer steps, so any scheduler works and checkpoints never compound it."""

    def __init__(self, engine: Any, factor: float) -> None:
        self._optimizer = engine.basic_optimizer
        self._factor = factor

    @contextmanager
    def around_optimizer_step(self) -> Iterator[None]:
        rates = [
            (group, group["lr"]) for group in self._optimizer.param_groups if group.get("lr") is not None
        ]
        for group, rate in rates:
            group["lr"] = rate * self._factor
        try:
            yield
        finally:
            for group, rate in rates:
                group["lr"] = rate


class OptimizerReset(Callback):
    """Forgets the moments that a checkpoint brings."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    @contextmanager
    def around_load(self, call: CheckpointCall) -> Iterator[None]:
        yield
        was_loaded = call.result[0] is not None
        if not reset_moments(self._engine) and was_loaded and self._engine.global_rank == 0:
            logger.warning("ds_guard: reset-optimizer found no moments in this optimizer's memory")


class SwitchToBFloat16(Callback):
    """Lets a bf16 engine take the checkpoints and the batches of the fp16 run that it continues."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        # The script still makes fp16 inputs, or relies on fp16's auto_cast, which bf16 does not have.
        every_float = bool(engine.config.get("fp16", {}).get("auto_cast"))
        self._cast_hook = engine.module.register_forward_pre_hook(
            lambda _module, args, kwargs: _cast((args, kwargs), every_float), with_kwargs=True, prepend=True
        )

    @contextmanager
    def around_load(self, call: CheckpointCall) -> Iterator[None]:
        engine, given = self._engine, call.arguments
        scaling = internals.loss_scaling(engine)
        weights_only = not internals.can_load_fp16_optimizer(engine) and _was_saved_in_fp16(
            Path(given["load_dir"]), given.get("tag")
        )
        if weights_only:
            logger.warning(
                "ds_guard: this engine cannot load fp16 optimizer state; the optimizer starts afresh"
            )
            given["load_optimizer_states"] = False
        with internals.finding_fp16_shards(engine):
            yield
        if weights_only:
            internals.copy_weights_to_master(engine)
        internals.set_loss_scaling(engine, scaling)  # the checkpoint brought fp16's scaler with it

    def close(self) -> None:
        self._cast_hook.remove()


def _was_saved_in_fp16(directory: Path, tag: Any) -> bool:
    config = Checkpoint(directory / str(tag or read_latest(directory))).description.config
    return bool(config and config.get("fp16", {}).get("enabled"))


def _cast(value: Any, every_float: bool) -> Any:
    if isinstance(value, torch.Tensor):
        wanted = value.is_floating_point() if every_float else value.dtype == torch.float16
        return value.bfloat16() if wanted else value
    if type(value) in (list, tuple):
        return type(value)(_cast(item, every_float) for item in value)
    return {key: _cast(item, every_float) for key, item in value.items()} if type(value) is dict else value
