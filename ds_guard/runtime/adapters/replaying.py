"""Lets a model run forward and backward again without DeepSpeed taking it for training."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from ds_guard.runtime.adapters.patching import do_nothing, replaced
from ds_guard.runtime.collectives import gather_numbers


class PeerStoppedError(RuntimeError):
    """Another rank has left the replay, so this one must leave before its next collective."""


@contextmanager
def engine_looking_away(engine: Any, guard_handles: Iterable[Any]) -> Iterator[None]:
    """No gradient is reduced or kept, no timer or profiler runs, and the step's gradients are set aside."""
    optimizer = engine.optimizer
    handles = [*guard_handles]
    handles += [h for name in ("_grad_acc_hooks", "_leaf_module_hooks") for h in getattr(optimizer, name, ())]
    slots = [(handle.hooks_dict_ref(), handle.id) for handle in handles]
    parameters = list(engine.module.parameters())
    for parameter in parameters:
        table = parameter._post_accumulate_grad_hooks or {}
        slots += [(table, key) for key in table]
    with ExitStack() as stack:
        for table, key in slots:
            if table and key in table:
                stack.callback(table.__setitem__, key, table[key])
                table[key] = do_nothing
        for parameter in parameters:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        quiet = {
            "_start_timers": do_nothing,
            "_stop_timers": do_nothing,
            "flops_profiler_enabled": do_nothing,
        }
        stack.enter_context(replaced(engine, **quiet))
        stack.enter_context(replaced(engine.tput_timer, start=do_nothing))
        yield


@contextmanager
def gathering_in_step(engine: Any, unobserved: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Under ZeRO-3, ranks confirm before each gather that all are still there.

    A rank that fails, or finishes early, answers once with a no. All then leave at the same point, and
    nobody waits in a collective that a peer will never join.
    """
    offload = getattr(engine.optimizer, "parameter_offload", None)
    if offload is None:
        yield
        return
    coordinator = offload.get_param_coordinator()
    module_stack = sys.modules[type(offload).__module__].FWD_MODULE_STACK
    stack_before = list(module_stack)
    stopped = False

    def anyone_left(leaving: bool) -> bool:
        return any(left for (left,) in gather_numbers([leaving]))

    def confirmed(collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal stopped
            with unobserved():
                stopped = stopped or anyone_left(False)
                if stopped:
                    raise PeerStoppedError("another rank left the replay")
                return collective(*args, **kwargs)

        return call

    guarded = {name: confirmed(getattr(coordinator, name)) for name in ("fetch_sub_module", "reset_step")}
    failed = True
    try:
        with replaced(coordinator, **guarded):
            yield
        failed = False
    finally:
        if not stopped:
            anyone_left(True)
        module_stack[:] = stack_before
        offload.partition_all_parameters()
        if any(flag for (flag,) in gather_numbers([failed])):
            _forget_interrupted_pass(engine, coordinator)


def _forget_interrupted_pass(engine: Any, coordinator: Any) -> None:
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
    for module in engine.module.modules():
        if hasattr(module._parameters, "_in_forward"):
            module._parameters._in_forward = False
