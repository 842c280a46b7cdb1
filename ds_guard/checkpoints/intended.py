"""Tells which of a checkpoint's tensors are non-finite on purpose."""

from __future__ import annotations

import re
from typing import Any

from ds_guard.checkpoints.allowances import (
    GUARD_STATE_KEY,
    RUNNING_STATISTICS,
    Allowed,
    merged,
    optimizer_entry,
    read_allowances,
)
from ds_guard.checkpoints.description import MODEL_STATES
from ds_guard.checkpoints.naming import NamedTensor

_MASK_OR_BOUND = re.compile(r"(mask(ed_bias)?|(min|max)_val|(in|out)put_(min|max))$")
_QUANTIZATION_STATE = re.compile(r"(.+)\.(quant_map|quant_state\.bitsandbytes__\w+)")
# The wrapper that a trainer saves through, or that it leaves out.
_WRAPPERS = re.compile(r"(^|\.)_orig_mod(?=\.)|^module(?=\.)")


class IntendedValues:
    """Goes by the guard's record where there is one, and otherwise by what the files say of each tensor."""

    def __init__(self, guard_state: Any) -> None:
        self._recorded: dict[str, Allowed] = {}
        self._packed: set[str] = set()
        self._frozen: set[str] = set()
        self._add_record(guard_state)

    def learn(self, file_name: str, root: Any) -> None:
        """Note a file's frozen and packed weights. Call it before asking about that file's tensors."""
        if not isinstance(root, dict):
            return
        weights = root.get("module") if MODEL_STATES.fullmatch(file_name) else root
        names = list(map(str, weights)) if isinstance(weights, dict) else []
        self._packed.update(match[1] for name in names if (match := _QUANTIZATION_STATE.fullmatch(name)))
        if not MODEL_STATES.fullmatch(file_name):
            return
        self._add_record(root.get(GUARD_STATE_KEY))
        for name, size in (root.get("frozen_param_shapes") or {}).items():
            self._frozen.add(name)
            if _is_packed_shape(size.arguments[0]):
                self._packed.add(name)
        if (groups := root.get("param_shapes")) is not None:
            trained = {name for group in groups for name in group}.union(root.get("shared_params") or ())
            self._frozen.update(name for name in names if name not in trained)

    def allowed_in(self, named: NamedTensor) -> Allowed | None:
        """Return which non-finite values the tensor may hold, if any."""
        name = named.name
        if name.endswith(RUNNING_STATISTICS):
            return None
        if named.role == "fp32 weights":
            # Without ZeRO they have no names, and any of them may copy a weight that began with inf.
            is_unnamed = named.is_named_by_key and "inf" in self._recorded.values()
            return "inf" if is_unnamed or _bare(name) in self._recorded else None
        if named.role not in ("weights", "buffer"):
            return self._recorded.get(optimizer_entry(named.role))
        is_frozen = name in self._frozen and named.role == "weights"
        if name in self._packed or (is_frozen and _is_packed_shape(named.tensor.shape)):
            return "nan"
        # Attention masks and the bounds of quantization observers are infinite.
        may_be_infinite = named.role == "buffer" or is_frozen or _MASK_OR_BOUND.search(name)
        return self._recorded.get(_bare(name), "inf" if may_be_infinite else None)

    def _add_record(self, guard_state: Any) -> None:
        record = {_bare(name): allowed for name, allowed in read_allowances(guard_state).items()}
        self._recorded = merged(self._recorded, record)


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name).lstrip(".")


def _is_packed_shape(shape: Any) -> bool:
    """bitsandbytes packs a 4-bit weight into one column, in which every bit pattern occurs."""
    return len(shape) == 2 and shape[1] == 1 and shape[0] >= 64
