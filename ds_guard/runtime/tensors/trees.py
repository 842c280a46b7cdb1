"""Finds the tensors inside a model's inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ds_guard.runtime.tensors.copies import attributes_of, is_batch_object

_MAX_DEPTH = 16


def _members(tree: Any, enter_objects: bool) -> list[tuple[Any, Any]]:
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, tuple | list):
        return list(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name, None)) for field in dataclasses.fields(tree)]
    return list(attributes_of(tree).items()) if enter_objects and is_batch_object(tree) else []


def named_tensors(
    tree: Any, path: str = "", enter_objects: bool = False, depth: int = 0
) -> Iterator[tuple[str, Tensor]]:
    """With `enter_objects`, also the tensors in the attributes of any class."""
    if isinstance(tree, Tensor):
        yield path, tree
    elif depth < _MAX_DEPTH:
        for key, member in _members(tree, enter_objects):
            yield from named_tensors(member, f"{path}.{key}" if path else str(key), enter_objects, depth + 1)


def tensors_in(tree: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(tree)]


def graph_outputs(outputs: Any) -> dict[str, Tensor]:
    """The outputs that take a gradient, by path. Objects are entered last, as most are caches."""
    for enter_objects in (False, True):
        named = named_tensors(outputs, enter_objects=enter_objects)
        if found := {path: tensor for path, tensor in named if tensor.grad_fn is not None}:
            return found
    return {}


def own_loss_path(outputs: Any) -> str | None:
    """The loss, where the model computes it: a scalar output, one named so, or the first of a tuple."""
    if isinstance(outputs, Mapping):
        path, loss = "loss", outputs.get("loss")
    elif isinstance(outputs, tuple | list) and outputs:
        path, loss = "0", outputs[0]
    else:
        path, loss = "", outputs
    return path if isinstance(loss, Tensor) and loss.ndim == 0 and loss.grad_fn is not None else None
