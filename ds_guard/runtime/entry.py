"""The ways in: `initialize`, `attach` and `install`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import deepspeed

from ds_guard.config.guard_config import GuardConfig
from ds_guard.errors import ConfigError
from ds_guard.events.models import StopEvent
from ds_guard.events.redaction import redact_text
from ds_guard.events.writer import EventWriter, resolve_run_dir
from ds_guard.runtime import preflight
from ds_guard.runtime.adapters.engine import can_train, config_of, is_engine
from ds_guard.runtime.guard import Guard, guard_of
from ds_guard.runtime.supervision import plan as supervised

Settings = GuardConfig | Mapping[str, Any] | None


class _Installed:
    """Stands in for `deepspeed.initialize` between `install` and `uninstall`."""

    def __init__(self, original: Callable[..., Any], settings: GuardConfig | None) -> None:
        self.__wrapped__ = original
        self.__name__ = "initialize"
        self.__doc__ = original.__doc__
        self.settings = settings
        self.active = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A name imported while we were installed outlives `uninstall`.
        if not self.active:
            return self.__wrapped__(*args, **kwargs)
        return _initialize(self.__wrapped__, args, kwargs, self.settings)


_installed: _Installed | None = None


def initialize(*args: Any, guard: Settings = None, **kwargs: Any) -> tuple[Any, Any, Any, Any]:
    """`deepspeed.initialize`, with the config validated first and a guard at `engine.ds_guard`.

    Takes the same arguments and gives the same four results. Raises `ConfigError` with every error in the
    config before DeepSpeed starts.
    """
    if _installed is None:
        return _initialize(deepspeed.initialize, args, kwargs, _as_settings(guard))
    return _initialize(_installed.__wrapped__, args, kwargs, _as_settings(guard) or _installed.settings)


def attach(engine: Any, guard: Settings = None) -> Guard:
    """Guard an engine that exists already. Call it on every rank. An engine keeps its first guard."""
    if not is_engine(engine):
        raise TypeError(f"attach takes a DeepSpeed engine, not {type(engine).__name__}")
    if (existing := guard_of(engine)) is not None:
        if (
            guard is not None
            and preflight.resolve_settings(config_of(engine), _as_settings(guard)) != existing.settings
        ):
            existing._recorder.warn("this engine has a guard already, which keeps its settings")
        return existing
    if not can_train(engine):
        raise ValueError("this engine has no optimizer, so it has no steps to guard")
    settings = preflight.resolve_settings(config_of(engine), _as_settings(guard))
    engine.ds_guard = new = Guard(engine, settings)
    supervised.watch(engine, resolve_run_dir(settings.run_dir))
    return new


def install(guard: Settings = None) -> None:
    """Make every later `deepspeed.initialize` behave as `ds_guard.initialize`, whoever calls it."""
    global _installed
    supervised.prepare_process()
    if _installed is None:
        deepspeed.initialize = _installed = _Installed(deepspeed.initialize, None)
    _installed.settings = _as_settings(guard)


def uninstall() -> None:
    """Undo `install`. Engines that have a guard keep it."""
    global _installed
    if _installed is not None:
        _installed.active = False
        if deepspeed.initialize is _installed:
            deepspeed.initialize = _installed.__wrapped__
        _installed = None


@contextmanager
def installed(guard: GuardConfig | None) -> Iterator[None]:
    """`install` for the length of a block. An earlier installation is kept."""
    earlier = _installed
    settings = earlier.settings if earlier else None
    install(guard or settings)
    try:
        yield
    finally:
        install(settings) if earlier else uninstall()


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
    arguments = supervised.prepare_arguments(arguments)
    try:
        settings = preflight.check(arguments, guard)
    except ConfigError as error:
        _record_config_error(error, guard)
        raise
    for name in ("config", "config_params"):
        if isinstance(arguments.get(name), dict):
            # DeepSpeed writes into its config.
            arguments[name] = preflight.copy_config(arguments[name])
        elif isinstance(arguments.get(name), os.PathLike):
            arguments[name] = os.fspath(arguments[name])
    engine, optimizer, loader, scheduler = original(**arguments)
    if can_train(engine):
        attach(engine, settings)
    return engine, optimizer, loader, scheduler


def _record_config_error(error: ConfigError, guard: GuardConfig | None) -> None:
    """Tells a supervisor that a restart would not help. There may be no process group yet."""
    run_dir = resolve_run_dir(guard.run_dir if guard else None)
    if run_dir is not None and os.environ.get("RANK", "0") == "0":
        EventWriter(run_dir).write(StopEvent(reason="config", message=redact_text(str(error))))
