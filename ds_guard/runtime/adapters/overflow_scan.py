"""Answers in the place of DeepSpeed's scan for non-finite gradients, which takes 13 operations a tensor."""

from __future__ import annotations

import functools
import inspect
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

from ds_guard.runtime.adapters.patching import replaced

_METHODS = ("has_overflow", "has_overflow_serial", "has_overflow_partitioned_grads_serial", "_has_inf_or_nan")
# Every name that the supported releases' `has_overflow` uses. One that uses another may do more than scan.
_KNOWN_NAMES = """
ByteTensor MAX ReduceOp _get_max_expert_parallel_group _model_parallel_all_reduce all_reduce append
bit16_groups bool byte cpu_offload current_device_name deepspeed dist dp_process_group
enable_backward_allreduce get_accelerator get_data_parallel_group get_model_parallel_group get_world_group
groups has_moe_params has_overflow_partitioned_grads_serial has_overflow_serial hasattr item local_overflow
mpu pipeline_enable_backward_allreduce to zero_reduce_scatter
"""


class OverflowScan:
    """The scan of ZeRO-1, ZeRO-2 and the half-precision optimizers of ZeRO-0."""

    def __init__(self, optimizer: Any) -> None:
        self._owner = getattr(optimizer, "overflow_checker", optimizer)
        kind = type(self._owner)
        # With offload the scan has run during backward, and ZeRO-3 scans one flat buffer.
        is_per_tensor = kind.__name__ in ("CheckOverflow", "DeepSpeedZeroOptimizer")
        self._applies = (
            is_per_tensor
            and kind.__module__.startswith("deepspeed.")
            and not vars(optimizer).get("cpu_offload")
        )

    def is_known(self) -> bool:
        """Whether the scan is DeepSpeed's own. Asked at each step, since people patch it at any time."""
        if not self._applies or not vars(self._owner).keys().isdisjoint(_METHODS):
            return False
        kind: Any = type(self._owner)
        codes = (getattr(getattr(kind, name), "__code__", None) for name in _METHODS if hasattr(kind, name))
        return _is_original(kind, tuple(codes))

    def answered(self) -> AbstractContextManager[None]:
        """Within the block the scan finds nothing. All ranks must enter it, as it leaves out a collective."""
        return replaced(self._owner, has_overflow=_found_nothing)


def _found_nothing(*_args: Any, **_kwargs: Any) -> bool:
    return False


@functools.cache
def _is_original(kind: type, codes: tuple[CodeType | None, ...]) -> bool:
    file = inspect.unwrap(vars(kind)["__init__"]).__code__.co_filename
    if not codes or any(code is None or code.co_filename != file for code in codes):
        return False
    return codes[0] is not None and set(codes[0].co_names) <= set(_KNOWN_NAMES.split())
