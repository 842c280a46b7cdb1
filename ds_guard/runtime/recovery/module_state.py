"""The part of a module's state that no optimizer holds, and that training may change all the same."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ds_guard.runtime.adapters.modules import is_persistent
from ds_guard.runtime.adapters.optimizers import local_part
from ds_guard.runtime.tensors.stats import SMALL_TENSOR_BYTES

_SAMPLED_VALUES = 16


class ModuleState:
    """Buffers, extra state, and frozen weights such as a teacher that is an average of its student.

    The frozen base of an adapter is too large to copy on suspicion. So the smallest frozen weights are kept,
    up to `room` bytes, and any other from when it is seen to change.
    """

    def __init__(self, model: Module, trained: set[int], room: int) -> None:
        self._model = model
        frozen = {name: one for name, one in model.named_parameters() if id(one) not in trained}
        self._kept, self._watched = dict[str, Tensor](), dict[str, Tensor]()
        for name, weights in sorted(frozen.items(), key=lambda item: local_part(item[1]).nbytes):
            room -= local_part(weights).nbytes
            if room >= 0:
                self._kept[name] = weights
            elif weights.is_floating_point() and local_part(weights).numel():
                self._watched[name] = weights
        self._first_values: dict[str, Tensor] = {}
        self.note_loaded_weights()

    def buffers(self) -> dict[str, Tensor]:
        """Return all but the large ones that no checkpoint holds, which are caches and masks."""
        return {
            f"{prefix}.{name}": buffer
            for prefix, module in self._model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not buffer.is_inference()
            and (buffer.nbytes <= SMALL_TENSOR_BYTES or is_persistent(module, name))
        }

    def frozen_weights(self) -> dict[str, Tensor]:
        return {name: local_part(weights) for name, weights in self._kept.items()}

    def note_loaded_weights(self) -> None:
        self._first_values = {name: _some_values(weights).clone() for name, weights in self._watched.items()}

    def find_changes(self, device: torch.device) -> Tensor | None:
        """Return a flag for each weight that is only watched, for `keep_changed`. It reads no value."""
        flags = [(_some_values(one) != self._first_values[name]).any() for name, one in self._watched.items()]
        return torch.stack([flag.to(device, non_blocking=True) for flag in flags]) if flags else None

    def keep_changed(self, flags: Tensor) -> None:
        for name, has_changed in zip(list(self._watched), flags.tolist(), strict=True):
            if has_changed:
                self._kept[name] = self._watched.pop(name)

    def extra_state(self) -> dict[Module, Any]:
        modules = (
            one for one in self._model.modules() if type(one).get_extra_state is not Module.get_extra_state
        )
        return {module: copy.deepcopy(module.get_extra_state()) for module in modules}

    @staticmethod
    def put_back(extra_state: dict[Module, Any]) -> None:
        for module, state in extra_state.items():
            if type(module).set_extra_state is not Module.set_extra_state:
                module.set_extra_state(copy.deepcopy(state))


def _some_values(weights: Tensor) -> Tensor:
    values = local_part(weights).detach().reshape(-1)
    return values[:: max(1, len(values) // _SAMPLED_VALUES)]
