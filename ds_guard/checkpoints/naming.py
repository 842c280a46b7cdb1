"""Gives the tensors in a shard the names that a user knows, also inside ZeRO's flat partitions."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ds_guard.checkpoints.description import MODEL_STATES, ZERO_STATES
from ds_guard.checkpoints.layout import PIPELINE_LAYER
from ds_guard.checkpoints.pickles import KeyPath, Tensor, find_tensors

_TRAINING_STATE = ("module", "frozen_param_fragments", "optimizer", "optimizer_state_dict")
_MASTER_WEIGHTS = ("single_partition_of_fp32_groups", "fp32_flat_groups", "fp32_groups_flat", "fp32_groups")


class Fragment(NamedTuple):
    name: str
    start: int
    numel: int


class NamedTensor(NamedTuple):
    name: str
    role: str
    """"weights", "buffer", "fp32 weights", or an optimizer state such as "exp_avg"."""
    tensor: Tensor
    fragments: list[Fragment] = []
    rest_is_padding: bool = False
    """Before DeepSpeed 0.20, ZeRO-3 leaves its padding uninitialised, so it can hold anything."""
    is_named_by_key: bool = False
    """Whether `name` is only its place in the optimizer's state, and not a parameter's name."""

    def pieces(self) -> list[NamedTensor]:
        """Split a flat partition into the parts that belong to each parameter."""
        return [
            NamedTensor(
                part.name,
                self.role,
                dataclasses.replace(self.tensor, offset=self.tensor.offset + part.start, shape=(part.numel,)),
            )
            for part in self.fragments
            if len(self.tensor.shape) == 1 and 0 <= part.start <= self.tensor.numel - part.numel
        ]


class Namer:
    """Names the tensors of a checkpoint's files. It learns from the model files, so give it those first."""

    def __init__(self, data_parallel: int) -> None:
        self._data_parallel = data_parallel
        self._buffers: set[str] = set()
        self._shapes: dict[int, Any] = {}

    def tensors(self, file_name: str, root: Any) -> Iterator[NamedTensor]:
        """Yield the weights and the optimizer's state. The user's own client state is left out."""
        model_file, zero_file = MODEL_STATES.fullmatch(file_name), ZERO_STATES.fullmatch(file_name)
        if model_file:
            if "module" not in root:
                raise ValueError("it holds no model")
            self._buffers.update(root.get("buffer_names") or ())
            self._shapes[int(model_file[2])] = root.get("param_shapes")
        if model_file or file_name.endswith("optim_states.pt"):
            if not any(key in root for key in _TRAINING_STATE):
                raise ValueError("it holds no optimizer state")
            shapes = self._shapes.get(int(zero_file[3])) if zero_file else None
            yield from self._weights(root.get("module"))
            yield from self._frozen_weights(root, model_file[1] if model_file else None)
            for key in ("optimizer", "optimizer_state_dict"):
                yield from self._optimizer(root.get(key), shapes, int(zero_file[2]) if zero_file else 0)
        elif layer := PIPELINE_LAYER.fullmatch(file_name):
            yield from self._weights(root, prefix=f"{int(layer[1])}.")
        elif file_name == "optimizer.pt":
            yield from self._optimizer(root, None, 0)
        elif re.search(r"model|adapter|^fp32\.|^exp_avg", file_name):
            yield from self._weights(root)

    def _weights(self, state: Any, prefix: str = "") -> Iterator[NamedTensor]:
        for path, tensor in find_tensors(state):
            name = prefix + _dotted(path)
            # A tied pipeline layer's buffers are listed under its key, not its number.
            tied = prefix and any(
                known.startswith("tied_modules.") and known.endswith(f".{_dotted(path)}")
                for known in self._buffers
            )
            yield NamedTensor(name, "buffer" if name in self._buffers or tied else "weights", tensor)

    def _frozen_weights(self, root: Any, zero3_rank: str | None) -> Iterator[NamedTensor]:
        for named in self._weights(root.get("frozen_param_fragments")):
            if zero3_rank is None:
                yield named
            else:
                shapes = {named.name: root["frozen_param_shapes"][named.name]}
                fragments = self._equal_shares(shapes, named.tensor, int(zero3_rank))
                yield named._replace(fragments=fragments, rest_is_padding=bool(fragments))

    def _optimizer(self, state: Any, shapes: Any, rank: int) -> Iterator[NamedTensor]:
        try:
            groups = self._fragments_by_group(state, shapes, rank)
        except (AttributeError, KeyError, IndexError, TypeError):  # a layout of another release or fork
            groups = []
        for path, tensor in find_tensors(state):
            if path[:1] == ("loss_scaler",):
                continue
            role = "fp32 weights" if path and path[0] in _MASTER_WEIGHTS else _dotted(path[-1:])
            # Each group is one flat parameter to the optimizer, so both are numbered alike.
            group = next((key for key in path if isinstance(key, int)), -1)
            fragments = groups[group] if 0 <= group < len(groups) else []
            is_shared_out = bool(fragments) and "fp32_flat_groups" in state
            yield NamedTensor(
                f"optimizer.{_dotted(path)}", role, tensor, fragments, is_shared_out, is_named_by_key=True
            )

    def _fragments_by_group(self, state: Any, shapes: Any, rank: int) -> list[list[Fragment]]:
        if "fp32_flat_groups" in state:
            return [
                self._equal_shares(group, flat, rank)
                for group, (_, flat) in zip(shapes, find_tensors(state["fp32_flat_groups"]), strict=False)
            ]
        return [
            [
                Fragment(str(name), int(at.state["start"]), int(at.state["numel"]))
                for name, at in group.items()
            ]
            for group in state["param_slice_mappings"]
        ]

    def _equal_shares(self, shapes: Any, flat: Tensor, rank: int) -> list[Fragment]:
        """Return this rank's fragments under ZeRO-3, which gives each rank an equal, padded share."""
        fragments, start = [], 0
        for name, size in shapes.items():
            numel = math.prod(size.arguments[0])
            share = -(-numel // self._data_parallel)
            fragments.append(Fragment(str(name), start, max(0, min(share, numel - rank * share))))
            start += share
        return fragments if start == flat.numel else []


def named_weights(state: Any) -> Iterator[NamedTensor]:
    """Yield the tensors of a state dict."""
    return (NamedTensor(_dotted(path), "weights", tensor) for path, tensor in find_tensors(state))


def _dotted(path: KeyPath) -> str:
    return ".".join(str(key) if isinstance(key, str | int) else "?" for key in path)
