"""The order in which this rank calls its modules, from the trace that ZeRO-3 keeps for prefetching."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import Module

from ds_guard.liveness.heartbeats import Departure, ModuleCalls
from ds_guard.runtime.adapters.patching import Patches
from ds_guard.runtime.failures import never_failing

_PRIVATE = "_PartitionedParameterCoordinator__"
_MAX_NAMES = 1000


class ModuleOrder:
    """ZeRO-3 is recording the order, is following it, or has left it. Only then is a module's call noted."""

    def __init__(self, engine: Any, coordinator: Any) -> None:
        self._engine = engine
        self._coordinator = coordinator
        self._pass_id = (-1, 0)
        self._departure: tuple[tuple[int, int], int, Module | None, Module] | None = None
        self._own_trace: list[Module] = []
        self._patches, self._until_next_pass, self._around_fetches = Patches(), Patches(), Patches()
        # The hook that begins a pass may be compiled with the model.
        self._patches.wrap(coordinator, "reset_step", torch.compiler.disable(self._around_reset))
        self._patches.wrap(coordinator, "_invalidate_trace", self._around_departure)

    def read(self, is_fetching: bool) -> ModuleCalls:
        order, place = self._trace()
        is_following = self._coordinator.is_complete_trace()
        if is_following:
            order = order[: place + is_fetching]  # a module is counted once its fetch has returned
        elif self._coordinator.is_invalid_trace():
            order = self._own_trace
        names = {id(module): name for name, module in self._engine.module.named_modules() if name}

        def name(module: Module | None) -> str:
            return "no further module" if module is None else names.get(id(module), type(module).__name__)

        first = max(0, len(order) - _MAX_NAMES)
        calls = ModuleCalls(
            pass_id=self._pass_id,
            first=first,
            names=list(map(name, order[first:])),
            follows_recorded_order=is_following,
        )
        if self._departure:
            pass_id, place, usual, called = self._departure
            calls.departure = Departure(
                pass_id=pass_id, place=place, expected=name(usual), called=name(called)
            )
        return calls

    def watch_fetches(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        """A fetch is where a pass waits for the other ranks' parameters."""

        def around(fetch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            before()
            result = fetch(*args, **kwargs)
            after()
            return result

        self._around_fetches.wrap(self._coordinator, "fetch_sub_module", around)

    def stop_watching_fetches(self) -> None:
        self._around_fetches.undo()

    def close(self) -> None:
        for patches in (self._around_fetches, self._until_next_pass, self._patches):
            patches.undo()

    def _trace(self) -> tuple[Sequence[Module], int]:
        state = vars(self._coordinator)
        return state[f"{_PRIVATE}submodule_order"], state[f"{_PRIVATE}step_id"]

    def _around_reset(self, reset: Callable[[], None]) -> None:
        reset()
        # Counted within the micro-step, so that a replay on some ranks does not set them apart for good.
        (earlier, passes), micro_step = self._pass_id, self._engine.micro_steps
        self._pass_id = (micro_step, passes + 1 if micro_step == earlier else 0)
        self._own_trace = []
        self._until_next_pass.undo()
        if self._coordinator.is_complete_trace():
            self._departure = None

    def _around_departure(self, invalidate: Callable[[], None]) -> None:
        """ZeRO-3 is about to forget the order. Only its caller knows the module that did not fit."""
        with never_failing("noting ZeRO-3's order of modules"):
            frame = sys._getframe(2)  # past this method and its wrapper
            self._departure = None
            if frame.f_code.co_name == "trace_prologue":
                (order, place), called = self._trace(), frame.f_locals["sub_module"]
                self._departure = (self._pass_id, place, order[place] if place < len(order) else None, called)
                self._own_trace = [*order[:place], called]
                self._until_next_pass.wrap(self._coordinator, "trace_prologue", self._around_call)
        invalidate()

    def _around_call(self, prologue: Callable[[Module], None], module: Module) -> None:
        # A loop that never calls the whole model begins no new pass, and must not grow this for ever.
        if len(self._own_trace) < 100 * _MAX_NAMES:
            self._own_trace.append(module)
        prologue(module)


def follow_module_order(engine: Any) -> ModuleOrder | None:
    """None without ZeRO-3, where calling a module involves no other rank."""
    offload = getattr(engine.optimizer, "parameter_offload", None)
    return None if offload is None else ModuleOrder(engine, offload.get_param_coordinator())
