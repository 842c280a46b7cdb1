"""All that an update changes on one rank, and how to put it back."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ds_guard.runtime.adapters import recovery
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.moments import inner_optimizers


@dataclass
class SmallState:
    """What is not in tensors of `TrainingState.tensors`."""

    entries: list[dict[Any, dict[str, Any]]]
    """Each optimizer's state by parameter, with None in the place of a tensor."""
    group_steps: list[list[Any]]
    scaling: dict[str, Any]
    torch_scaler: dict[str, Any] | None


def why_state_cannot_be_restored(adapter: EngineAdapter) -> str | None:
    optimizer = adapter.engine.optimizer
    if getattr(optimizer, "swap_optimizer", False) or getattr(optimizer, "params_in_nvme_and_cpu", False):
        return "part of the state is on NVMe"
    if adapter.uses_deepcompile:
        return "DeepCompile keeps state of its own"
    is_paged = any(getattr(one, "is_paged", False) for one in inner_optimizers(adapter.engine))
    return "a paged optimizer moves its state by itself" if is_paged else adapter.unsafe_to_skip


class TrainingState:
    def __init__(self, adapter: EngineAdapter) -> None:
        self._adapter = adapter
        self._engine = adapter.engine
        # These hold a slice of the weights in fp32, from which one all-gather makes the rest.
        self._gathers = adapter.stage != 3 and hasattr(self._engine.optimizer, "update_lp_params")

    def tensors(self) -> dict[Any, Tensor]:
        """By keys that stay the same from step to step."""
        found: dict[Any, Tensor] = dict(enumerate(self._weights()))
        for number, optimizer in enumerate(inner_optimizers(self._engine)):
            for weights, state in optimizer.state.items():
                named = state.items() if isinstance(state, dict) else ()
                found |= {(number, id(weights), key): one for key, one in named if isinstance(one, Tensor)}
        return found

    def _weights(self) -> list[Tensor]:
        masters = self._adapter.optimizer.master_weights()
        if self._gathers:
            return masters
        if self._adapter.stage == 3:
            return masters + [one.ds_tensor for group in self._engine.optimizer.fp16_groups for one in group]
        return [*masters, *(one for one in self._adapter.optimizer.updated_parameters() if one.requires_grad)]

    def expected_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values()) + self.bytes_to_come()

    def bytes_to_come(self) -> int:
        """Most optimizers make their state in the first step, so two moments are allowed for."""
        updated = self._adapter.optimizer.master_weights() or self._weights()
        state = sum(one.nbytes for one in self.tensors().values()) - sum(
            one.nbytes for one in self._weights()
        )
        return max(0, 2 * sum(tensor.nbytes for tensor in updated) - state)

    def is_on_host(self) -> bool:
        """Whether the optimizer keeps its state in host memory."""
        return any(one.is_cpu for one in self._adapter.optimizer.master_weights() or self._weights())

    def trained_parameters(self) -> set[int]:
        """Return the ids of the parameters that `tensors` covers."""
        return {id(one) for one in self._adapter.optimizer.updated_parameters() if one.requires_grad}

    def small_state(self) -> SmallState:
        optimizers, scaler = list(inner_optimizers(self._engine)), self._adapter.scale.torch_scaler
        return SmallState(
            [
                {weights: _without_tensors(state) for weights, state in one.state.items()}
                for one in optimizers
            ],
            [[copy.copy(group.get("step")) for group in one.param_groups] for one in optimizers],
            {
                name: value
                for name, value in recovery.loss_scaling(self._engine).items()
                if name != "overflow"
            },
            scaler.state_dict() if scaler else None,
        )

    def put_back(self, small: SmallState) -> None:
        """Before the tensors are, since it drops the state that has been made since."""
        optimizers = inner_optimizers(self._engine)
        for optimizer, entries, steps in zip(optimizers, small.entries, small.group_steps, strict=True):
            for weights, state in list(optimizer.state.items()):
                if weights not in entries:
                    del optimizer.state[weights]
                elif isinstance(state, dict):
                    for key in state.keys() - entries[weights].keys():
                        del state[key]
                    state.update(
                        {key: copy.deepcopy(one) for key, one in entries[weights].items() if one is not None}
                    )
            for group, step in zip(optimizer.param_groups, steps, strict=False):
                group.update({} if step is None else {"step": copy.copy(step)})
        recovery.set_loss_scaling(self._engine, {name: copy.copy(one) for name, one in small.scaling.items()})
        if small.torch_scaler and (scaler := self._adapter.scale.torch_scaler):
            scaler.load_state_dict(small.torch_scaler)

    @torch.no_grad()
    def spread_weights(self) -> None:
        """Brings every copy of the weights in line with the shards. All ranks must call it."""
        optimizer = self._engine.optimizer
        if self._gathers:
            optimizer.update_lp_params()
        elif self._adapter.stage == 3:
            optimizer._partition_all_parameters()
            optimizer.invalidate_secondary_tensor()
            if persistent := optimizer.persistent_parameters:
                persistent[0].all_gather(persistent)
                optimizer.invalidate_secondary_tensor()


def _without_tensors(state: Any) -> dict[str, Any]:
    named = state.items() if isinstance(state, dict) else ()
    return {key: None if isinstance(value, Tensor) else copy.deepcopy(value) for key, value in named}
