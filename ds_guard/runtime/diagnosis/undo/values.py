"""Saves one Python object, without what it refers to, and gives the way to put it back."""

from __future__ import annotations

import array
import copy
import ctypes
import mmap
import operator
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from types import CellType, FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor

from ds_guard.runtime.adapters.autograd import outside_dispatch_modes
from ds_guard.runtime.adapters.optimizers import is_partitioned
from ds_guard.runtime.tensors.stats import SMALL_TENSOR_BYTES, have_same_values

Restore = Callable[[], None]
CONTAINERS = (OrderedDict, dict, list, deque, set)
_EMPTY = object()


class IrreversibleError(BaseException):
    """The replay is about to do what cannot be undone. It is no Exception, so that no model catches it."""


class Budget:
    """The bytes that copies may still take."""

    def __init__(self, size: int) -> None:
        self._left = size

    def take(self, size: int) -> bool:
        fits = size <= self._left
        self._left -= size if fits else 0
        return fits


def members_of(container: Any) -> list[Any]:
    """Read through the built-in base, since a subclass may fetch or compute on access."""
    kinds: tuple[Any, ...] = (*CONTAINERS, tuple, frozenset)
    base = next((kind for kind in kinds if issubclass(type(container), kind)), None)
    if base is None:
        return []
    return list(base.values(container) if issubclass(base, dict) else base.__iter__(container))


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


def cannot_be_rewound(value: Any) -> bool:
    """Generators, built-in iterators, open files and shared memory. An iterator class has only attributes."""
    kind = type(value)
    if issubclass(kind, mmap.mmap | ctypes.Array) or ctypes.c_int.__base__ in kind.__mro__:
        return True
    if kind.__module__ in ("multiprocessing.sharedctypes", "multiprocessing.managers"):
        return True
    advance = getattr(kind, "__next__", None)
    is_console = any(value is stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
    return advance is not None and type(advance) is not FunctionType and not is_console


def save_value(value: Any, budget: Budget) -> Restore | None:
    """None where the object has no state but its attributes."""
    kind = type(value)
    if (base := next((base for base in CONTAINERS if issubclass(kind, base)), None)) is not None:
        return _save_container(value, base)
    if issubclass(kind, Tensor):
        return _save_tensor(value, budget)
    if kind is CellType:
        return _save_cell(value)
    if issubclass(kind, numpy.ndarray | bytearray | array.array):
        return _save_array(value, budget)
    return _save_generator(value, kind)


def _are_same(left: Iterable[Any], right: list[Any]) -> bool:
    left = list(left)
    return len(left) == len(right) and all(map(operator.is_, left, right))


def _save_container(container: Any, base: Any) -> Restore:
    keys = list(base.__iter__(container))
    values = list(base.values(container)) if issubclass(base, dict) else None

    def restore() -> None:
        if _are_same(base.__iter__(container), keys) and (
            values is None or _are_same(base.values(container), values)
        ):
            return
        base.clear(container)
        if values is None:
            (set.update if base is set else base.extend)(container, keys)
        for key, value in zip(keys, values or (), strict=False):
            base.__setitem__(container, key, value)

    return restore


def _save_cell(cell: CellType) -> Restore:
    before = cell_value(cell)

    def restore() -> None:
        if before is not _EMPTY:
            cell.cell_contents = before
        elif cell_value(cell) is not _EMPTY:
            del cell.cell_contents

    return restore


def _save_tensor(tensor: Tensor, budget: Budget) -> Restore | None:
    """Covers what no dispatch mode sees: an assignment to `.data`, and a write by a custom kernel."""
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if (
        not is_ordinary
        or is_partitioned(tensor)
        or tensor.is_nested
        or tensor.is_meta
        or tensor.is_inference()
    ):
        return None
    with outside_dispatch_modes():
        data = tensor.data
        is_state = type(tensor) is Tensor and tensor.nbytes <= SMALL_TENSOR_BYTES and 0 not in tensor.stride()
        values = data.clone() if is_state and budget.take(tensor.nbytes) else None

    def restore() -> None:
        if (tensor.data_ptr(), tensor.shape, tensor.stride()) != (data.data_ptr(), data.shape, data.stride()):
            tensor.data = data
        if values is not None and not have_same_values(data, values):
            data.copy_(values)

    return restore


def _save_array(values: Any, budget: Budget) -> Restore | None:
    is_numpy = isinstance(values, numpy.ndarray)
    if is_numpy and not values.flags.writeable:
        return None
    if not budget.take(values.nbytes if is_numpy else memoryview(values).nbytes):
        raise IrreversibleError("uses arrays that are larger than max_held_bytes")
    before = copy.copy(values)
    return lambda: values.__setitem__(... if is_numpy else slice(None), before)


def _save_generator(generator: Any, kind: type) -> Restore | None:
    if issubclass(kind, torch.Generator | numpy.random.RandomState):
        with outside_dispatch_modes():
            state = generator.get_state()
        return lambda: generator.set_state(state)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        state = generator.getstate()
        return lambda: generator.setstate(state)
    if issubclass(kind, numpy.random.Generator | numpy.random.BitGenerator):
        bits = getattr(generator, "bit_generator", generator)
        state = bits.state
        return lambda: setattr(bits, "state", state)
    return None
