"""The parts of an engine that a recovery profile must reach, because loading a checkpoint overwrites them."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ds_guard.runtime.adapters.patching import Patches

_SCALER_ATTRIBUTES = ("loss_scaler", "loss_scale_config", "dynamic_loss_scale", "cur_scale", "overflow")


def set_clipping(engine: Any, limit: float) -> None:
    engine._config.gradient_clipping = limit
    if hasattr(engine.optimizer, "clip_grad"):
        engine.optimizer.clip_grad = limit


def loss_scaling(engine: Any) -> dict[str, Any]:
    """The optimizer's attributes that make up its loss scaler, copied."""
    own = vars(engine.optimizer)
    return {name: copy.copy(own[name]) for name in _SCALER_ATTRIBUTES if name in own}


def set_loss_scaling(engine: Any, scaling: dict[str, Any]) -> None:
    vars(engine.optimizer).update(scaling)


def can_load_fp16_optimizer(engine: Any) -> bool:
    """Without ZeRO, BF16_Optimizer and the fp16 wrappers store their state in different layouts."""
    return bool(engine.zero_optimization()) or type(engine.optimizer).__name__ != "BF16_Optimizer"


@contextmanager
def finding_fp16_shards(engine: Any) -> Iterator[None]:
    """A bf16 engine is meant to fall back on fp16's file names, but before 0.19 it never notices the need."""

    def existing_names(names_of: Callable[..., Any], load_dir: Any, tag: Any, bf16_mode: bool) -> Any:
        names = names_of(load_dir, tag, bf16_mode)
        return None if bf16_mode and names and not any(map(os.path.exists, names)) else names

    with Patches() as patches:
        patches.wrap(engine, "_get_all_zero_checkpoint_names", existing_names)
        yield


def copy_weights_to_master(engine: Any) -> None:
    engine.optimizer._restore_from_bit16_weights()
