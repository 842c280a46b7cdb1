"""Reads from a rank's files what tells one save from another. Optimizer shards do not state their step."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ds_guard.checkpoints.allowances import GUARD_STATE_KEY
from ds_guard.checkpoints.description import entry_at
from ds_guard.checkpoints.pickles import Tensor, find_tensors
from ds_guard.checkpoints.shards import Shard

UPDATES_KEY = "optimizer_updates"
"""In the guard's state: the optimizer's own count of its steps."""

_SAMPLED_PARAMETERS = 8
_SAMPLED_VALUES = 2048
# How far rounding can move a weight from its fp32 copy: relative, and absolute.
_ROUNDING = {"float32": (0.0, 0.0), "float16": (2.0**-10, 2.0**-24), "bfloat16": (2.0**-7, 1e-37)}


class ModelSigns:
    """One model file. Give it the optimizer shards that go with it in the order of their ranks."""

    def __init__(self, shard: Shard) -> None:
        root = shard.root
        self.step = int(root["global_steps"])
        self.updates = self.step - int(root.get("skipped_steps") or 0)
        self.recorded_updates = entry_at(root, GUARD_STATE_KEY, UPDATES_KEY)
        self._shard = shard
        self._weights = {path[0]: tensor for path, tensor in find_tensors(root["module"]) if len(path) == 1}
        self._covered: Counter[str] = Counter()

    def share_of_differing_weights(self, shard: Shard) -> float | None:
        """Under ZeRO-1 and 2, the weights are the shards' fp32 weights, rounded. None if none compare."""
        state = shard.root["optimizer_state_dict"]
        flats = [flat for _, flat in find_tensors(state.get("single_partition_of_fp32_groups"))]
        pairs = []
        for flat, group in zip(flats, state.get("param_slice_mappings") or (), strict=False):
            for name, place in group.items():
                start, numel = int(place.state["start"]), int(place.state["numel"])
                weight, offset = self._weights.get(name), self._covered[name]
                self._covered[name] += numel
                if weight and numel and offset + numel <= weight.numel and start + numel <= flat.numel:
                    pairs.append((numel, weight, offset, flat, start))
        pairs = [pair for pair in pairs if _is_comparable(pair[1]) and _is_comparable(pair[3])]
        differs = []
        for numel, weight, offset, flat, start in sorted(pairs, key=lambda one: -one[0])[
            :_SAMPLED_PARAMETERS
        ]:
            count, (relative, absolute) = min(numel, _SAMPLED_VALUES), _ROUNDING[weight.dtype]
            values = zip(
                _floats(self._shard, weight, offset, count), _floats(shard, flat, start, count), strict=True
            )
            differs.append(
                any(abs(ours - exact) > abs(exact) * relative + absolute for ours, exact in values)
            )
        return sum(differs) / len(differs) if differs else None


def count_updates(shard: Shard) -> int | None:
    """The optimizer's own count of its steps. Some, such as SGD, keep none."""
    counts = []
    for value in _steps(_inner_state(shard)):
        if isinstance(value, int | float):
            counts.append(value)
        counts += [_floats(shard, one, 0, 1)[0] for _, one in find_tensors(value) if _is_comparable(one)]
    return int(max(counts)) if counts else None


def parameter_groups(shard: Shard) -> Any:
    return entry_at(_inner_state(shard), "param_groups") or ()


def _inner_state(shard: Shard) -> Any:
    """The state of the torch optimizer, within that of DeepSpeed's wrapper if there is one."""
    state = shard.root.get("optimizer_state_dict") or shard.root["optimizer"]
    return state.get("base_optimizer_state", state.get("optimizer_state_dict", state))


def _steps(state: Any, depth: int = 3) -> Iterator[Any]:
    if isinstance(state, dict) and "step" in state:
        yield state["step"]
    elif depth and isinstance(state, dict | list):
        for part in state.values() if isinstance(state, dict) else state:
            yield from _steps(part, depth - 1)


def _is_comparable(tensor: Tensor) -> bool:
    """Whether its values are floats that lie in the order in which ZeRO flattens them."""
    stride = 1
    for size, actual in zip(reversed(tensor.shape), reversed(tensor.strides), strict=True):
        if size > 1 and actual != stride:
            return False
        stride *= size
    return tensor.dtype in _ROUNDING and stride > 0


def _floats(shard: Shard, tensor: Tensor, start: int, count: int) -> tuple[float, ...]:
    data = shard.read_values(tensor, start, count)
    if tensor.dtype == "bfloat16":  # the upper half of a float32
        data = b"".join(b"\0\0" + data[place : place + 2] for place in range(0, len(data), 2))
    return struct.unpack(f"<{count}{'e' if tensor.dtype == 'float16' else 'f'}", data)
