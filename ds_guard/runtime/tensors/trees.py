"""Finds the tensors inside a model's inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor

from ds_guard.runtime.tensors.copies import attributes_of, is_batch_object


def _members(tree: Any, enter_objects: bool, by_keys: bool) -> list[tuple[Any, Any]]:
    if isinstance(tree, tuple | list):
        return list(enumerate(tree))
    if isinstance(tree, dict) and not by_keys:
        return list(dict.items(tree))
    if isinstance(tree, Mapping):
        return list(
            tree.items() if by_keys or type(tree) is MappingProxyType else attributes_of(tree).items()
        )
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name, None)) for field in dataclasses.fields(tree)]
    return list(attributes_of(tree).items()) if enter_objects and is_batch_object(tree) else []


def named_tensors(
    tree: Any, enter_objects: bool = False, by_keys: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """With `enter_objects`, also the tensors in the attributes of any class.

    A mapping may compute its values on demand, so it is asked for them only `by_keys`.
    """
    waiting: list[tuple[str, Any]] = [("", tree)]
    entered: dict[int, Any] = {}
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, Tensor):
            yield path, value
        elif value is not None and id(value) not in entered:
            entered[id(value)] = value
            members = _members(value, enter_objects, by_keys)
            waiting += [(f"{path}.{key}" if path else str(key), member) for key, member in reversed(members)]


def tensors_in(tree: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(tree)]


def graph_outputs(outputs: Any) -> dict[str, Tensor]:
    """The outputs that take a gradient, by path. Objects are entered last, as most are caches."""
    for enter_objects in (False, True):
        named = named_tensors(outputs, enter_objects=enter_objects)
        if found := {path: tensor for path, tensor in named if tensor.grad_fn is not None}:
            return found
    return {}


def own_loss_path(outputs: Mapping[str, Tensor]) -> str | None:
    """The loss, where the model computes it: a scalar output, one named so, or the first of a tuple."""
    paths = (path for path in outputs if path in ("", "0") or path.rpartition(".")[2] == "loss")
    return next((path for path in paths if outputs[path].ndim == 0 and path.count(".") <= 1), None)
