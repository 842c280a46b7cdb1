"""Watches a replay's operations, so that their writes can be undone and their collectives cannot hang."""

from __future__ import annotations

import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ds_guard.runtime.adapters import autograd
from ds_guard.runtime.diagnosis.lockstep import Lockstep
from ds_guard.runtime.diagnosis.undo.python_state import PythonState
from ds_guard.runtime.diagnosis.undo.values import Budget, IrreversibleError
from ds_guard.runtime.tensors.stats import storage_of
from ds_guard.runtime.tensors.trees import tensors_in

_COLLECTIVE = re.compile(
    "all_?reduce|all_?gather|all_?to_?all|scatter_tensor|broadcast_$|^send|^recv|barrier"
)
_CHANGES_NO_VALUES = ("record_stream", "detach_", "requires_grad_")


class TensorState(autograd.TorchDispatchMode):
    """Copies older memory just before it is overwritten. `python` puts it back, and `undo` the gradients."""

    supports_higher_order_operators = True

    def __init__(self, undo: ExitStack, budget: Budget, lockstep: Lockstep, python: PythonState) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._undo = undo
        self._budget = budget
        self._lockstep = lockstep
        self._python = python
        self._made_here: set[StorageWeakRef] = set()
        self._copied: set[tuple[Any, ...]] = set()
        self.leaves_set_aside: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._python.check()
        kwargs, name = kwargs or {}, autograd.name_of(func)
        inputs = tensors_in((args, kwargs))
        for tensor in inputs:
            self._set_aside_if_trained_elsewhere(tensor)
        written = []
        if "c10d" in func.namespace:
            self._confirm_collective(name, args, inputs)
            written = inputs if func.namespace == "c10d" or name.endswith("_") else []
        elif func.namespace != "aten" and _COLLECTIVE.search(name):
            raise IrreversibleError("communicates outside torch")
        elif autograd.writes_in_place(func) and name not in _CHANGES_NO_VALUES:
            written = tensors_in(autograd.written_arguments(func, args, kwargs))
        for tensor in written:
            self._copy_if_older(tensor, changes_layout=torch.Tag.inplace_view in func.tags)
        result = func(*args, **kwargs)
        if autograd.returns_new_memory(func) and func.namespace != "c10d":
            shared = set(map(storage_of, inputs))
            self._made_here.update(new for new in map(storage_of, tensors_in(result)) if new not in shared)
        return result

    def _confirm_collective(self, name: str, args: Any, inputs: list[Tensor]) -> None:
        if name.startswith(("send", "recv", "isend", "irecv", "batch_p2p")):
            raise IrreversibleError("sends to single ranks")
        if (group := autograd.group_of_collective(args)) is not None:
            # Only in an all-to-all may the ranks bring different amounts.
            is_uneven = "to" in name.replace("into", "")
            sizes = None if is_uneven else [(tensor.numel(), tensor.dtype) for tensor in inputs]
            self._lockstep.confirm(f"{name} {sizes}", group)

    def _set_aside_if_trained_elsewhere(self, tensor: Tensor) -> None:
        """Another model's parameter must get no gradient from the replay."""
        is_new_leaf = tensor.requires_grad and tensor.is_leaf and id(tensor) not in self.leaves_set_aside
        if is_new_leaf and storage_of(tensor) not in self._made_here:
            self.leaves_set_aside.add(id(tensor))
            autograd.set_gradient_aside(self._undo, tensor)

    def _copy_if_older(self, tensor: Tensor, changes_layout: bool) -> None:
        storage = storage_of(tensor)
        if storage in self._made_here or changes_layout or not tensor.numel():
            return
        if tensor.layout is not torch.strided:
            raise IrreversibleError("writes into a sparse tensor")
        place = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        if place not in self._copied:
            if not self._budget.take(tensor.numel() * tensor.element_size()):
                raise IrreversibleError("overwrites tensors that are larger than max_held_bytes")
            self._copied.add(place)
            self._python.add_restore(partial(_put_back, tensor.detach(), tensor.clone()))


def _put_back(tensor: Tensor, values: Tensor) -> None:
    tensor.data.copy_(values.detach())
