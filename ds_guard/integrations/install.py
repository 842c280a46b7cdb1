"""`attach`, `install` and `uninstall`: the ways to guard an engine that a framework builds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ds_guard.integrations.exports import stop_watching_exports, watch_exports
from ds_guard.integrations.frameworks import join_frameworks
from ds_guard.integrations.trainer_class import change_trainer_class
from ds_guard.integrations.trainer_restarts import release_trainers, supervise_trainers
from ds_guard.integrations.trl_datasets import forget_packing, remember_packing
from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.entry import Settings, as_settings, attach_guard, replace_initialize, restore_initialize
from ds_guard.runtime.guard import Guard

_patches = Patches()


def attach(engine: Any, guard: Settings = None) -> Guard:
    """Guard an engine that exists already. Call it on every rank. An engine keeps its first guard."""
    return attach_guard(engine, guard, join_frameworks)


def install(guard: Settings = None) -> None:
    """Make every later `deepspeed.initialize` behave as `ds_guard.initialize`, whoever calls it.

    A Trainer that uses DeepSpeed also gets a `GuardCallback`.
    """
    replace_initialize(guard, join_frameworks)
    remember_packing()
    supervise_trainers()
    watch_exports()

    def train(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
        from ds_guard.integrations.transformers import guarded_train

        return guarded_train(as_settings(guard), original, self, *args, **kwargs)

    _patches.undo()
    change_trainer_class(_patches, lambda kind: _patches.wrap(kind, "train", train))


def uninstall() -> None:
    """Undo `install`, and any change to Trainer's class. Engines that have a guard keep it."""
    restore_initialize()
    _patches.undo()
    stop_watching_exports()
    release_trainers()
    forget_packing()
