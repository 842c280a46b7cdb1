"""Keeps non-finite state out of an engine's checkpoints, and carries the guard's counters in them."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Callable
from typing import Any, Literal

from ds_guard.config.guard_config import GuardConfig
from ds_guard.events.models import CheckpointEvent
from ds_guard.runtime.adapters.patching import wrap_method
from ds_guard.runtime.policy import Policy
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.saves.damage import model_tensors, optimizer_tensors, refuse_poisoned_save

STATE_KEY = "ds_guard"
STATE_VERSION = 1


class SaveGuard:
    def __init__(self, engine: Any, settings: GuardConfig, policy: Policy, recorder: Recorder) -> None:
        self._engine = engine
        self._settings = settings
        self._policy = policy
        self._recorder = recorder
        wrap_method(engine, "save_checkpoint", self._around_save)
        wrap_method(engine, "save_16bit_model", self._around_save_weights)
        wrap_method(engine, "load_checkpoint", self._around_load)

    def _around_save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        call = inspect.signature(save).bind(*args, **kwargs)
        given = call.arguments
        tag = f"global_step{engine.global_steps}" if given.get("tag") is None else str(given["tag"])
        suspects = itertools.chain(model_tensors(engine.module), optimizer_tensors(engine, None))
        refuse_poisoned_save(suspects, self._settings, self._recorder, given["save_dir"], tag, together=True)
        state = {"version": STATE_VERSION, **self._policy.state_dict()}
        given["client_state"] = {**(given.get("client_state") or {}), STATE_KEY: state}
        saved = save(*call.args, **call.kwargs)
        self._record("saved", given["save_dir"], tag)
        return saved

    def _around_save_weights(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        # Outside ZeRO-3 people call this on rank 0 alone. Under it, nothing is written without gathering.
        gathers = engine.zero_optimization_partition_weights()
        if not gathers or engine.zero_gather_16bit_weights_on_model_save():
            directory = args[0] if args else kwargs.get("save_dir")
            suspects = model_tensors(engine.module)
            refuse_poisoned_save(suspects, self._settings, self._recorder, directory, together=gathers)
        return save(*args, **kwargs)

    def _around_load(self, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path, client_state = load(*args, **kwargs)
        if path is None:
            return path, client_state
        given = inspect.signature(load).bind(*args, **kwargs).arguments
        state = client_state.pop(STATE_KEY, None) if isinstance(client_state, dict) else None
        if not given.get("load_module_only"):
            self._restore_counters(state)
        self._recorder.step = self._engine.global_steps
        self._record("loaded", given["load_dir"], os.path.basename(os.path.dirname(path)))
        return path, client_state

    def _restore_counters(self, state: Any) -> None:
        readable = isinstance(state, dict) and state.get("version") == STATE_VERSION
        if state is not None and not readable:
            self._recorder.warn("the checkpoint's counters are from a newer ds_guard, and start again from 0")
        self._policy.load_state_dict(state if readable else {})

    def _record(self, action: Literal["saved", "loaded"], directory: Any, tag: str) -> None:
        place = os.path.abspath(str(directory))
        self._recorder.write(
            CheckpointEvent(step=self._engine.global_steps, action=action, directory=place, tag=tag)
        )
