"""Reads the structure of a pickle that torch wrote. Nothing that it names is imported or called."""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

KeyPath = tuple[Any, ...]

# The dtype of each storage class, and how many values of it make one element.
_FLOAT_STORAGES = {
    "DoubleStorage": ("float64", 1),
    "FloatStorage": ("float32", 1),
    "HalfStorage": ("float16", 1),
    "BFloat16Storage": ("bfloat16", 1),
    "ComplexDoubleStorage": ("float64", 2),
    "ComplexFloatStorage": ("float32", 2),
}
_ELEMENT_BYTES = {
    "ComplexDoubleStorage": 16,
    **dict.fromkeys(["DoubleStorage", "LongStorage", "ComplexFloatStorage"], 8),
    **dict.fromkeys(["FloatStorage", "IntStorage", "QInt32Storage"], 4),
    **dict.fromkeys(["HalfStorage", "BFloat16Storage", "ShortStorage"], 2),
}


class Inert(dict[Any, Any]):
    """Stands in for any object in a pickle, and keeps what the pickle would have built it from."""

    origin = ""
    arguments: tuple[Any, ...]
    appended: list[Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_keywords: Any) -> Inert:
        inert = super().__new__(cls)
        inert.arguments, inert.appended = arguments, []
        return inert

    def __init__(self, *_arguments: Any, **_keywords: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> Inert:
        return Inert(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: list[Any]) -> None:
        self.appended.extend(items)


@dataclass(frozen=True)
class Storage:
    key: str
    kind: str
    nbytes: int


@dataclass(frozen=True)
class Tensor:
    """A view of a storage. Offset and strides count values of `dtype`."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def runs(self) -> Iterator[tuple[int, int]]:
        """The start and length of each stretch of the storage that the view covers."""
        if not self.numel:
            return
        axes = sorted((stride, size) for stride, size in zip(self.strides, self.shape, strict=True))
        axes = [(stride, size) for stride, size in axes if stride and size > 1]
        length = 1
        while axes and axes[0][0] == length:
            length *= axes.pop(0)[1]
        for steps in itertools.product(*(range(0, stride * size, stride) for stride, size in axes)):
            yield self.offset + sum(steps), length


class InertUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], names: set[str], storages: dict[str, Storage]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self._names = names
        self._storages = storages

    def find_class(self, module: str, name: str) -> type[Inert]:
        self._names.add(f"{module}.{name}")
        # A new class each time, because a pickle can set attributes on what it names.
        return type("Inert", (Inert,), {"origin": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] != "storage":
            return Inert()
        kind, key, numel = _last_name(identity[1]), str(identity[2]), int(identity[4])
        return self._storages.setdefault(key, Storage(key, kind, numel * _ELEMENT_BYTES.get(kind, 1)))


def find_tensors(root: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Tensor]]:
    """Every tensor under `root`, in order, with the keys that lead to it."""
    pending = [(path, root)]
    seen: set[int] = set()
    while pending:
        path, value = pending.pop()
        if isinstance(value, Tensor):
            yield path, value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            pending.extend(reversed(_children(path, value)))


def _children(path: KeyPath, value: Any) -> list[tuple[KeyPath, Any]]:
    if isinstance(value, Inert) and value.origin.startswith("torch.") and "._rebuild_" in value.origin:
        # The other arguments hold attributes of the tensor, such as DeepSpeed's gradient buffers.
        name, arguments = _last_name(value), value.arguments
        if name.startswith("_rebuild_from_type"):
            arguments = arguments[2]
        elif name.startswith("_rebuild_parameter"):
            arguments = arguments[:1]
        if arguments and isinstance(arguments[0], Storage):
            return [(path, _tensor(*arguments))]
        return [(path, argument) for argument in arguments]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    children = [((*path, key), item) for key, item in items]
    if isinstance(value, Inert):
        children += [(path, value.arguments), (path, value.appended), (path, value.state)]
    return children


def _tensor(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
    # Newer dtypes come with an untyped storage, and are named after requires_grad and the hooks.
    stated = _last_name(rest[2]) if len(rest) > 2 else ""
    dtype, parts = _FLOAT_STORAGES.get(storage.kind, (stated, 1))
    shape, strides = tuple(map(int, shape)), tuple(int(stride) * parts for stride in strides)
    if parts > 1:
        shape, strides = (*shape, parts), (*strides, 1)
    return Tensor(storage, dtype, int(offset) * parts, shape, strides)


def _last_name(value: Any) -> str:
    return str(getattr(value, "origin", "")).rpartition(".")[2]
