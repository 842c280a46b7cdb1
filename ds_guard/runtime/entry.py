"""The ways in: `initialize`, `attach`, and a replacement for `deepspeed.initialize`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import deepspeed

from ds_guard.config.guard_config import GuardConfig
from ds_guard.runtime import preflight
from ds_guard.runtime.adapters.engine import can_train, config_of, is_engine
from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.attempt.plan import current_plan, with_recovery_overlay
from ds_guard.runtime.guard import Guard, guard_of

Settings = GuardConfig | Mapping[str, Any] | None
Join = Callable[[Any], None]
"""Called with each engine that a framework has built, while that framework is still among the callers."""


@dataclass
class _Replacement:
    """What stands in for `deepspeed.initialize` between `install` and `uninstall`."""

    original: Callable[..., Any]
    settings: GuardConfig | None = None
    join: Join | None = None
    patches: Patches = field(default_factory=Patches)

    def around(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = _initialize(original, args, kwargs, self.settings)
        if self.join:
            self.join(result[0])
        return result


_replacement: _Replacement | None = None


def initialize(*args: Any, guard: Settings = None, **kwargs: Any) -> tuple[Any, Any, Any, Any]:
    """`deepspeed.initialize`, with the config validated first and a guard at `engine.ds_guard`.

    Takes the same arguments and gives the same four results. Raises `ConfigError` with every error in the
    config before DeepSpeed starts.
    """
    if _replacement is None:
        return _initialize(deepspeed.initialize, args, kwargs, _as_settings(guard))
    return _initialize(_replacement.original, args, kwargs, _as_settings(guard) or _replacement.settings)


def attach_guard(engine: Any, guard: Settings, join: Join) -> Guard:
    if not is_engine(engine):
        raise TypeError(f"attach takes a DeepSpeed engine, not {type(engine).__name__}")
    existing = guard_of(engine)
    if existing is None and not can_train(engine):
        raise ValueError("this engine has no optimizer, so it has no steps to guard")
    settings = preflight.resolve_settings(config_of(engine), _as_settings(guard))
    if existing is None:
        engine.ds_guard = existing = Guard(engine, settings)
        join(engine)
    elif guard is not None and settings.model_dump() != existing.settings.model_dump():
        existing.recorder.warn("this engine has a guard already, which keeps its settings")
    return existing


def replace_initialize(guard: Settings, join: Join | None) -> None:
    global _replacement
    settings = _as_settings(guard)
    if _replacement is None:
        _replacement = _Replacement(deepspeed.initialize)
        _replacement.patches.wrap(deepspeed, "initialize", _replacement.around)
    _replacement.settings, _replacement.join = settings, join


def restore_initialize() -> None:
    global _replacement
    if _replacement is not None:
        _replacement.patches.undo()
        _replacement = None


@contextmanager
def initialize_replaced(guard: GuardConfig | None, join: Join | None = None) -> Iterator[None]:
    """For the length of a block. An earlier replacement is kept."""
    earlier = _replacement
    settings, earlier_join = (earlier.settings, earlier.join) if earlier else (None, None)
    replace_initialize(guard or settings, join)
    try:
        yield
    finally:
        replace_initialize(settings, earlier_join) if earlier else restore_initialize()


def _as_settings(guard: Settings) -> GuardConfig | None:
    if guard is None or isinstance(guard, GuardConfig):
        return guard
    if isinstance(guard, Mapping):
        return GuardConfig(**guard)
    raise TypeError(f"guard must be a GuardConfig, not {type(guard).__name__}")


def _initialize(
    original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], guard: GuardConfig | None
) -> tuple[Any, Any, Any, Any]:
    arguments = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    if (plan := current_plan()) and plan.overlay and (config := preflight.load_config(arguments)) is not None:
        arguments = with_recovery_overlay(arguments, config, plan)
    settings = preflight.check(arguments, guard)
    for name in ("config", "config_params"):
        if isinstance(arguments.get(name), dict):
            # DeepSpeed writes into its config.
            arguments[name] = preflight.copy_config(arguments[name])
        elif isinstance(arguments.get(name), os.PathLike):
            arguments[name] = os.fspath(arguments[name])
    engine, optimizer, loader, scheduler = original(**arguments)
    if can_train(engine) and guard_of(engine) is None:
        engine.ds_guard = Guard(engine, settings or preflight.resolve_settings(config_of(engine), guard))
    return engine, optimizer, loader, scheduler
