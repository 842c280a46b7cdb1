"""Describes a training in a few digests, by which a later attempt recognises it.

Nothing here runs the script's own code or draws a random number, so training is not changed by it.
"""

from __future__ import annotations

import hashlib
import os
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from ds_guard.liveness.commands import without_times
from ds_guard.runtime.adapters.engine import config_of
from ds_guard.runtime.adapters.optimizers import full_shape, local_part

_SAMPLED = 8
_LIBRARY = re.compile(r"/(?:site|dist)-packages/|/ds_guard/(?:runtime|integrations)/")


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:16]


def folder_trait(directory: str | os.PathLike[str]) -> str:
    return digest(without_times(os.path.relpath(directory)))


def engine_traits(engine: Any) -> dict[str, str]:
    """Describe an engine, but for the keys of its config that a recovery profile may change."""
    config = config_of(engine)
    settings = [config.get("optimizer"), config.get("scheduler"), engine.train_batch_size()]
    return {"settings": digest(outline(settings)), **model_traits(engine.module)}


def model_traits(model: Module) -> dict[str, str]:
    """Return the model's shape, rates and first weights, and the lines of the script that led here."""
    parameters = dict(model.named_parameters())
    trained = [local_part(one) for one in parameters.values() if one.requires_grad]
    calls = traceback.extract_stack()
    return {
        "model": digest([(name, tuple(full_shape(one))) for name, one in parameters.items()]),
        "layers": digest(
            [[one for one in vars(layer).values() if type(one) is float] for layer in model.modules()]
        ),
        "weights": digest(outline(trained)),
        "caller": digest([(one.name, one.lineno) for one in calls if not _LIBRARY.search(one.filename)]),
    }


def outline(value: Any, depth: int = 4) -> object:
    """Return the sizes and a few of the values in a dataset or any other nest of objects."""
    if value is None or isinstance(value, int | float | str | bytes | os.PathLike):
        return without_times(str(value)[:200]) if isinstance(value, str | os.PathLike) else repr(value)[:200]
    if isinstance(value, Tensor) or _is_a(value, "numpy", "ndarray"):
        return _outline_array(value)
    if not depth:
        return type(value).__name__
    if _is_a(value, "datasets", "Dataset"):  # as stored, so that no transform runs and no image is decoded
        rows = value.with_format("arrow")[_places(len(value))].to_pylist()
        return len(value), outline(rows, depth)
    if _is_a(value, "pandas", "DataFrame") or _is_a(value, "pandas", "Series"):
        return value.shape, outline(value.iloc[_places(len(value))].to_numpy().tolist(), depth)
    if isinstance(value, dict):
        return len(value), [(outline(key), outline(one, depth - 1)) for key, one in _first_items(value)]
    if isinstance(value, list | tuple | range):
        return len(value), [outline(value[place], depth - 1) for place in _places(len(value))]
    return type(value).__name__, outline(getattr(value, "__dict__", None), depth)


def _outline_array(array: Any) -> object:
    if not array.shape or 0 in array.shape or getattr(array, "is_meta", False):
        return tuple(array.shape)
    corner = (slice(_SAMPLED),) * (len(array.shape) - 1)
    return tuple(array.shape), outline(array[(_places(len(array)), *corner)].tolist())


def _places(length: int) -> list[int]:
    return sorted({(length - 1) * number // (_SAMPLED - 1) for number in range(_SAMPLED)}) if length else []


def _first_items(mapping: Mapping[Any, Any]) -> Sequence[tuple[Any, Any]]:
    return [item for item, _ in zip(mapping.items(), range(4 * _SAMPLED), strict=False)]


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
