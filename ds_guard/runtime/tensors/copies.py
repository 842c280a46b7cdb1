"""Copies a batch of any class, without running that class's code or sharing its containers."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

_MAX_OBJECTS = 10_000
_MAX_FIELDS = 64
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def slots_of(kind: type) -> dict[str, Any]:
    own = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {name: slot for table in own for name, slot in table.items() if type(slot) is MemberDescriptorType}


def attribute_table(value: Any) -> dict[str, Any] | None:
    """The object's own `__dict__`, past any `__getattr__`."""
    try:
        # A thread-local object has a table for each thread, which only its own lookup finds.
        lookup = threading.local if issubclass(type(value), threading.local) else object
        table = lookup.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return table if isinstance(table, dict) else None


def attributes_of(value: Any) -> dict[str, Any]:
    attributes = dict(attribute_table(value) or {})
    for name, slot in slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return attributes


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Past any `__setattr__` and any property."""
    if (slot := slots_of(type(owner)).get(name)) is not None:
        slot.__set__(owner, value)
    elif (table := attribute_table(owner)) is not None:
        table[name] = value


def is_batch_object(value: Any, depth: int = 2) -> bool:
    """Whether it holds tensors, itself or a few levels down. Modules and functions do not count."""
    if type(value) in _SCALARS or callable(value) or isinstance(value, ModuleType):
        return False
    attributes = attributes_of(value)
    return len(attributes) < _MAX_FIELDS and any(_shows_a_tensor(part, depth) for part in attributes.values())


def _shows_a_tensor(value: Any, depth: int) -> bool:
    if isinstance(value, Tensor):
        return True
    if isinstance(value, dict):
        return len(value) < _MAX_FIELDS and any(isinstance(part, Tensor) for part in dict.values(value))
    if isinstance(value, list | tuple):
        return depth > 0 and any(_shows_a_tensor(part, depth - 1) for part in value[:1])
    return depth > 0 and is_batch_object(value, depth - 1)


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """A copy of `tree` with `change` applied to each tensor. What is no part of a batch is shared."""
    return _Copier(change).copy(tree)


class _Copier:
    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        self._change = change
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) not in self._copies:
            if len(self._copies) > _MAX_OBJECTS:
                raise ValueError(f"it has more than {_MAX_OBJECTS} parts")
            self._copies[id(value)] = self._change(value) if isinstance(value, Tensor) else self._build(value)
        return self._copies[id(value)]

    def _build(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            plain = self._copies[id(value)] = {}
            plain.update({key: self.copy(member) for key, member in value.items()})
            return plain
        if kind is tuple:
            return tuple(self._items(value))
        if isinstance(value, tuple):
            return self._tuple(value)
        if kind is MappingProxyType:
            return {key: self.copy(member) for key, member in value.items()}
        base: Any = next(
            (b for b in (OrderedDict, defaultdict, dict, list, deque) if issubclass(kind, b)), object
        )
        if base is object:
            is_record = isinstance(value, Mapping) or dataclasses.is_dataclass(kind)
            # A copy of an object that cleans up after itself would clean up after the original.
            if hasattr(kind, "__del__") or not (is_record or is_batch_object(value)):
                return value
            base = SimpleNamespace if isinstance(value, SimpleNamespace) else object
        duplicate = self._copies[id(value)] = base.__new__(kind)
        if isinstance(value, dict):
            for key, member in base.items(value):
                base.__setitem__(duplicate, key, self.copy(member))
            if base is defaultdict:
                duplicate.default_factory = value.default_factory  # type: ignore[attr-defined]
        elif isinstance(value, list | deque):
            base.extend(duplicate, self._items(list(base.__iter__(value))))
        if kind is not base or attribute_table(value):
            for name, member in attributes_of(value).items():
                set_attribute(duplicate, name, self.copy(member))
        return duplicate

    def _tuple(self, value: tuple[Any, ...]) -> Any:
        kind = type(value)
        items = self._items(list(value))
        if all(item is original for item, original in zip(items, value, strict=True)):
            return value
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)

    def _items(self, items: Sequence[Any]) -> Sequence[Any]:
        # Lists of numbers or texts can be long.
        return items if _SCALARS.issuperset(map(type, items)) else [self.copy(item) for item in items]
