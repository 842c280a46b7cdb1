"""Lets a model run forward and backward again without DeepSpeed taking it for training."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from ds_guard.runtime.adapters import autograd
from ds_guard.runtime.adapters.engine import is_engine
from ds_guard.runtime.adapters.patching import Patches, do_nothing, replaced

is_replaying = False
"""While it is set, every guard in the process passes over what it sees."""
ENTRIES_TO_AN_ENGINE = ("deepspeed.runtime.engine", "deepspeed.runtime.zero.parameter_offload")


def disturbs_another_engine(frame: FrameType, engine: Any) -> bool:
    """Whether this call would train another engine, or begin gathers of its own that nobody confirms."""
    owner = frame.f_locals.get("self")
    if type(owner).__name__ == "DeepSpeedZeRoOffload":
        return owner is not getattr(engine.optimizer, "parameter_offload", None)
    if (
        frame.f_code.co_name not in ("forward", "_forward_prologue")
        or not is_engine(owner)
        or owner is engine
    ):
        return False
    is_partitioned = owner.zero_optimization_partition_weights()  # type: ignore[union-attr]
    return bool(is_partitioned or (frame.f_code.co_name == "forward" and torch.is_grad_enabled()))


@contextmanager
def hidden_from_engine(engine: Any) -> Iterator[None]:
    """No gradient is reduced or kept, no timer or profiler runs, and the step's gradients are set aside."""
    global is_replaying
    with ExitStack() as stack:
        for name in ("_grad_acc_hooks", "_leaf_module_hooks"):
            for handle in getattr(engine.optimizer, name, ()):
                autograd.mute_hook(stack, handle.hooks_dict_ref(), handle.id)
        for parameter in engine.module.parameters():
            autograd.set_gradient_aside(stack, parameter)
        quiet = dict.fromkeys(("_start_timers", "_stop_timers", "flops_profiler_enabled"), do_nothing)
        stack.enter_context(replaced(engine, **quiet))
        stack.enter_context(replaced(engine.tput_timer, start=do_nothing))
        is_replaying = True
        try:
            yield
        finally:
            is_replaying = False


@contextmanager
def confirming_gathers(engine: Any, confirm: Callable[[str], None]) -> Iterator[None]:
    """Under ZeRO-3, call `confirm` with a description of each gather before it begins.

    Stopping at the collective itself would be too late, with parameters left in flight.
    """
    offload = getattr(engine.optimizer, "parameter_offload", None)
    if offload is None:
        yield
        return
    coordinator = offload.get_param_coordinator()
    module_stack = sys.modules[type(offload).__module__].FWD_MODULE_STACK
    stack_before = list(module_stack)
    names = {id(module): name for name, module in engine.module.named_modules()}

    def confirmed(gather: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with autograd.outside_dispatch_modes():
            confirm(f"gather {names.get(id(args[0])) if args else ''}")
            return gather(*args, **kwargs)

    try:
        with Patches() as patches:
            patches.wrap(coordinator, "fetch_sub_module", confirmed)
            patches.wrap(coordinator, "reset_step", confirmed)
            yield
    finally:
        module_stack[:] = stack_before
        _cancel_stopped_gathers(engine, coordinator)
        offload.partition_all_parameters()


def _cancel_stopped_gathers(engine: Any, coordinator: Any) -> None:
    """A gather that the model made itself stops at its collective, with the parameter marked in flight."""
    under_way = coordinator._PartitionedParameterCoordinator__inflight_param_registry
    for parameter in engine.module.parameters():
        if parameter.ds_status.name == "INFLIGHT" and parameter not in under_way:
            parameter.ds_status = type(parameter.ds_status).NOT_AVAILABLE
            parameter.data = parameter.data.new_empty(0)


def forget_interrupted_pass(engine: Any) -> None:
    """ZeRO-3 must record its order of modules afresh. All ranks must call it, or none."""
    offload = getattr(engine.optimizer, "parameter_offload", None)
    if offload is None:
        return
    coordinator = offload.get_param_coordinator()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
    for module in engine.module.modules():
        if hasattr(module._parameters, "_in_forward"):
            module._parameters._in_forward = False
