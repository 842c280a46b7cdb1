"""Finds and replaces the tensors inside a model's inputs and outputs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def _members(tree: Any) -> list[tuple[Any, Any]]:
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, tuple | list):
        return list(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name, None)) for field in dataclasses.fields(tree)]
    return []


def named_tensors(tree: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, Tensor):
        yield path, tree
        return
    for key, member in _members(tree):
        yield from named_tensors(member, f"{path}.{key}" if path else str(key))


def tensors_in(tree: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(tree)]


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """A copy of `tree` with `change` applied to each tensor. Other objects are shared."""
    if isinstance(tree, Tensor):
        return change(tree)
    members = {key: map_tensors(change, member) for key, member in _members(tree)}
    if not members:
        return tree
    if isinstance(tree, tuple | list):
        values = list(members.values())
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return members
    duplicate = copy.copy(tree)
    for key, member in members.items():
        if isinstance(duplicate, MutableMapping):
            duplicate[key] = member
        else:
            object.__setattr__(duplicate, key, member)
    return duplicate
