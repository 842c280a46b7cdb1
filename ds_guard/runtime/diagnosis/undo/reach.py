"""Saves the Python objects that running code could reach, just before it could.

Saving all that a model refers to would take in the trainer, the data loader and their threads. So an
attribute is followed only once some code that names it is about to run. Everything found this way was there
before the replay, which tells it from the replay's own objects.
"""

from __future__ import annotations

import dis
import functools
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

from torch import Tensor
from torch.nn import Module

from ds_guard.runtime.adapters.autograd import gradient_hooks
from ds_guard.runtime.adapters.modules import CALLED_BY_TORCH
from ds_guard.runtime.diagnosis.undo.values import (
    Budget,
    IrreversibleError,
    Restore,
    cannot_be_rewound,
    cell_value,
    members_of,
    save_value,
)
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.tensors.copies import attribute_table, attributes_of, set_attribute, slots_of

_MAX_OBJECTS = 2_000_000
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SETS_ANY_ATTRIBUTE = frozenset({"setattr", "delattr", "vars", "__dict__", "__setattr__"})
_HOLDS_USERS_STATE = {"builtins", "collections", "types", "argparse", "weakref", "functools", "_thread"}
_LIBRARIES = (sys.stdlib_module_names - _HOLDS_USERS_STATE) | {
    "torch",
    "deepspeed",
    "ds_guard",
    "triton",
    "numpy",
}
_WRAPPERS = (functools.partial, functools.partialmethod, staticmethod, classmethod, property)


def is_library(module_name: Any) -> bool:
    """Their state is none of the model's: it is caches and locks, or is put back elsewhere."""
    return isinstance(module_name, str) and module_name.partition(".")[0] in _LIBRARIES


def names_used(code: CodeType, *operations: str) -> set[str]:
    return {one.argval for one in dis.get_instructions(code) if one.opname in operations}


class Reach:
    """`follow` the roots, call `enter` before each function first runs, and `restore` at the end."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._followed: dict[int, Any] = {}
        self._saved: dict[int, Any] = {}
        self._restores: list[Restore] = []
        self._attributes: list[tuple[Any, dict[str, Any]]] = []
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], list[Any]]] = {}
        self._used: set[str | CodeType] = {"forward", "backward", "setup_context", *CALLED_BY_TORCH}
        self._waiting: dict[str | CodeType, list[tuple[str, Any]]] = defaultdict(list)
        self._assigned: set[str] = set()
        self._assigns_any_name = False
        self._closures_found: set[CodeType] = set()
        self.left_alone: set[str] = set()
        """Names that something else has set meanwhile."""

    def enter(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        texts = {constant for constant in code.co_consts if isinstance(constant, str)}
        self._assigned |= names_used(code, "STORE_ATTR", "DELETE_ATTR")
        self._assigns_any_name |= not _SETS_ANY_ATTRIBUTE.isdisjoint(code.co_names)
        for name in names_used(code, "STORE_GLOBAL", "DELETE_GLOBAL"):
            self._globals.setdefault((id(scope), name), (scope, [scope[name]] if name in scope else []))
        found = [(name, scope[name]) for name in names_used(code, "LOAD_GLOBAL") if name in scope]
        # Functions inside this one are made in the replay, and so are the variables that they share with it.
        self._closures_found.update(constant for constant in code.co_consts if isinstance(constant, CodeType))
        if code.co_freevars and code not in self._closures_found:
            if rebound := names_used(code, "STORE_DEREF").intersection(code.co_freevars):
                raise IrreversibleError(f"changes `{min(rebound)}` in a closure that is out of reach")
            found += [(name, frame.f_locals.get(name)) for name in code.co_freevars]
        # A module that is imported within the function is no global of it.
        found += [(name, sys.modules.get(name)) for name in names_used(code, "IMPORT_NAME")]
        attributes = names_used(code, "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
        keys: list[str | CodeType] = [code, *texts, *attributes]
        for key in keys:
            self._used.add(key)
            found += self._waiting.pop(key, ())
        self.follow(found)

    def follow(self, named_values: Iterable[tuple[str, Any]]) -> None:
        pending = list(named_values)
        while pending:
            name, value = pending.pop()
            if type(value) in _ATOMS or id(value) in self._followed:
                continue
            if cannot_be_rewound(value):
                raise IrreversibleError(f"uses `{name}`, a {type(value).__name__} that cannot be rewound")
            if len(self._followed) > _MAX_OBJECTS:
                raise IrreversibleError(f"uses more than {_MAX_OBJECTS} objects through `{name}`")
            self._followed[id(value)] = value
            self.save(value)
            pending += [(name, part) for part in _parts_of(value) if type(part) not in _ATOMS]
            pending += self._named_parts_of(value)

    def save(self, value: Any) -> None:
        if type(value) not in _ATOMS and id(value) not in self._saved:
            self._saved[id(value)] = value
            if (restore := save_value(value, self._budget)) is not None:
                self._restores.append(restore)

    def _named_parts_of(self, value: Any) -> list[tuple[str, Any]]:
        """Those that code has named already. The others wait for it."""
        kind = type(value)
        parts: list[tuple[str | CodeType, str, Any]] = []
        if kind is FunctionType:
            parts += self._variables_of(value)
        if (attributes := _attributes_in_reach(value)) is not None:
            self._attributes.append((value, attributes))
            parts += [(name, name, part) for name, part in attributes.items() if type(part) not in _ATOMS]
        if attributes and issubclass(kind, Module):
            # A model's own containers are saved even if no code names them, as under `getattr`.
            for part in attributes.values():
                self.save(part)
        ready = []
        for key, name, part in parts:
            # Python calls special methods without naming them.
            if key in self._used or (name.startswith("__") and type(part) is FunctionType):
                ready.append((name, part))
            else:
                self._waiting[key].append((name, part))
        return ready

    def _variables_of(self, function: Any) -> list[tuple[str | CodeType, str, Any]]:
        code = function.__code__
        self._closures_found.add(code)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        variables = {name: cell_value(cell) for name, cell in cells.items()}
        if is_library(function.__globals__.get("__name__")):
            # A library's decorator is never entered, but the function inside it may be.
            return [("forward", name, value) for name, value in variables.items() if callable(value)]
        for cell in cells.values():
            self.save(cell)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return [
            (code, name, value) for name, value in [*variables.items(), *(("a default", d) for d in defaults)]
        ]

    def restore(self) -> None:
        """Only what differs is written, since other threads may be using the rest."""
        for restore in reversed(self._restores):
            with never_failing("undoing a replay"):
                restore()
        for owner, before in self._attributes:
            with never_failing("undoing a replay"):
                self._restore_attributes(owner, before)
        for (_, name), (scope, before_if_any) in self._globals.items():
            if name not in self.left_alone:
                scope.update({name: before_if_any[0]}) if before_if_any else scope.pop(name, None)

    def _restore_attributes(self, owner: Any, before: Mapping[str, Any]) -> None:
        kind, now = type(owner), _attributes_in_reach(owner) or {}
        is_shared = issubclass(kind, ModuleType | Tensor)
        restores_all = issubclass(kind, Module) or (self._assigns_any_name and not is_shared)
        for name in now.keys() | before.keys():
            is_same = name in now and name in before and now[name] is before[name]
            if is_same or name in self.left_alone or not (restores_all or name in self._assigned):
                continue
            if issubclass(kind, type):
                type.__setattr__(owner, name, before[name]) if name in before else type.__delattr__(
                    owner, name
                )
            elif name in before:
                set_attribute(owner, name, before[name])
            elif name in slots_of(kind):
                slots_of(kind)[name].__delete__(owner)
            else:
                (attribute_table(owner) or {}).pop(name)


def _attributes_in_reach(value: Any) -> dict[str, Any] | None:
    kind = type(value)
    if issubclass(kind, type):
        is_ours = not is_library(getattr(value, "__module__", None)) and value.__module__ != "builtins"
        return dict(vars(value)) if is_ours else None
    if issubclass(kind, ModuleType):
        attributes = attributes_of(value)
        return None if is_library(attributes.get("__name__")) else attributes
    if is_library(kind.__module__) and not issubclass(kind, Module | Tensor):
        return None
    return attributes_of(value) if attribute_table(value) is not None or slots_of(kind) else None


def _parts_of(value: Any) -> list[Any]:
    """What code can get from an object without naming it."""
    kind = type(value)
    if issubclass(kind, type):
        return list(value.__mro__[1:])
    if kind in (MethodType, BuiltinMethodType, MethodWrapperType):
        return [value.__self__, getattr(value, "__func__", None)]
    if issubclass(kind, _WRAPPERS):
        return [
            getattr(value, name, None) for name in ("func", "args", "keywords", "__func__", "fget", "fset")
        ]
    if issubclass(kind, weakref.ref):
        return [value()]
    if issubclass(kind, Tensor):
        return [kind, *gradient_hooks(value)]
    # torch wraps some hooks in an object of its own.
    table = attribute_table(value) or {} if callable(value) else {}
    return [kind, table.get("__wrapped__"), table.get("hook"), *members_of(value)]
