"""Saves the Python objects that running code could reach, just before it could.

Saving all that a model refers to would take in the trainer, the data loader and their threads. So an
attribute is followed only once some code that names it is about to run. Everything found this way was there
before the replay, which tells it from the replay's own objects.
"""

from __future__ import annotations

import contextvars
import dis
import functools
import gc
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
    CONTAINERS,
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
_GETS_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__"})
_HOLDS_USERS_STATE = {"builtins", "collections", "types", "argparse", "weakref", "functools", "_thread"}
_LIBRARIES = (sys.stdlib_module_names - _HOLDS_USERS_STATE) | {
    "torch",
    "deepspeed",
    "ds_guard",
    "triton",
    "numpy",
}
_WRAPPERS = (functools.partial, functools.partialmethod, staticmethod, classmethod, property)
_CACHED_FUNCTION = type(functools.cache(len))
# Models keep these as their own, unlike the rest of torch.
_STATEFUL_IN_TORCH = ("torch.optim.", "torch.quasirandom", "torch.utils.data.", "torch.distributions.")


def is_library(module_name: Any) -> bool:
    """Their state is none of the model's: it is caches and locks, or is put back elsewhere."""
    if not isinstance(module_name, str) or module_name.startswith(_STATEFUL_IN_TORCH):
        return False
    return module_name.partition(".")[0] in _LIBRARIES


def names_used(code: CodeType, *operations: str) -> set[str]:
    return {one.argval for one in dis.get_instructions(code) if one.opname in operations}


class Reach:
    """`follow` the roots, call `enter` before each function first runs, and `restore` at the end.

    Without a budget it only finds objects: it saves none, and refuses none.
    """

    def __init__(self, budget: Budget | None) -> None:
        self._budget = budget
        self.followed: dict[int, Any] = {}
        self.assigned: set[str] = set()
        """The attributes that the entered code sets."""
        self._only_guessed: set[int] = set()
        self._saved: set[int] = set()
        self._restores: list[tuple[Any, Restore]] = []
        self._attributes: list[tuple[Any, dict[str, Any]]] = []
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], list[Any]]] = {}
        called_by_torch = ("forward", "backward", "setup_context", *CALLED_BY_TORCH)
        self._used: set[str | CodeType] = set(called_by_torch if budget else ())
        self._waiting: dict[str | CodeType, list[tuple[str, Any]]] = defaultdict(list)
        self._assigns_any_name = False
        self._closures_found: set[CodeType] = set()
        self.left_alone: set[str] = set()
        """Names that a signal handler has set meanwhile."""

    def enter(self, code: CodeType, scope: dict[str, Any], frame: FrameType | None = None) -> None:
        self.assigned |= names_used(code, "STORE_ATTR", "DELETE_ATTR")
        self._assigns_any_name |= not _SETS_ANY_ATTRIBUTE.isdisjoint(code.co_names)
        for name in names_used(code, "STORE_GLOBAL", "DELETE_GLOBAL"):
            self._globals.setdefault((id(scope), name), (scope, [scope[name]] if name in scope else []))
        found = [(name, scope[name]) for name in names_used(code, "LOAD_GLOBAL") if name in scope]
        # Functions inside this one are made in the replay, and so are the variables that they share with it.
        self._closures_found.update(constant for constant in code.co_consts if isinstance(constant, CodeType))
        if frame is not None and code.co_freevars and code not in self._closures_found:
            if rebound := names_used(code, "STORE_DEREF").intersection(code.co_freevars):
                raise IrreversibleError(f"changes `{min(rebound)}` in a closure that is out of reach")
            found += [(name, frame.f_locals.get(name)) for name in code.co_freevars]
        # A module that is imported within the function is no global of it.
        found += [(name, sys.modules.get(name)) for name in names_used(code, "IMPORT_NAME")]
        names = names_used(code, "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
        names.update(constant for constant in code.co_consts if isinstance(constant, str))
        keys: list[str | CodeType] = [code, *names]
        for key in keys:
            self._used.add(key)
            found += self._waiting.pop(key, ())
        self.follow(found)
        if frame is not None and not _GETS_ANY_ATTRIBUTE.isdisjoint(code.co_names):
            self._guess_computed_names(names, [value for _, value in found] + list(frame.f_locals.values()))

    def _guess_computed_names(self, names: set[str], at_hand: list[Any]) -> None:
        """Code that computes a name may get any attribute of a module, or of an object that it has."""
        owners = set(map(id, at_hand))
        owners.update(id(table[name]) for _, table in self._attributes for name in names if name in table)
        opened = [
            table
            for owner, table in self._attributes
            if issubclass(type(owner), Module)
            or (id(owner) in owners and not issubclass(type(owner), ModuleType | type))
        ]
        self.follow((pair for table in opened for pair in table.items()), is_guess=True)

    def follow(self, named_values: Iterable[tuple[str, Any]], is_guess: bool = False) -> None:
        """What cannot be rewound is refused, unless it is only a guess that the code will get to it."""
        pending, refuses = list(named_values), self._budget is not None and not is_guess
        while pending:
            name, value = pending.pop()
            is_new = id(value) not in self.followed
            if type(value) in _ATOMS or not (is_new or (refuses and id(value) in self._only_guessed)):
                continue
            if cannot_be_rewound(value):
                if refuses:
                    raise IrreversibleError(f"uses `{name}`, a {type(value).__name__} that cannot be rewound")
                continue
            if len(self.followed) > _MAX_OBJECTS:
                raise IrreversibleError(f"uses more than {_MAX_OBJECTS} objects through `{name}`")
            self.followed[id(value)] = value
            (self._only_guessed.add if is_guess else self._only_guessed.discard)(id(value))
            self.save(value)
            pending += [(name, part) for part in _parts_of(value) if type(part) not in _ATOMS]
            pending += self._named_parts_of(value, is_new)

    def save(self, value: Any) -> None:
        if self._budget is not None and type(value) not in _ATOMS and id(value) not in self._saved:
            restore = save_value(value, self._budget)
            if restore is not None:
                self._saved.add(id(value))
                self._restores.append((value, restore))

    def add_restore(self, restore: Restore) -> None:
        """All restores run newest first, so memory that was saved twice ends with its oldest values."""
        self._restores.append((None, restore))

    def _named_parts_of(self, value: Any, is_new: bool) -> list[tuple[str, Any]]:
        """Those that code has named already. The others wait for it."""
        kind = type(value)
        parts: list[tuple[str | CodeType, str, Any]] = []
        if kind is FunctionType:
            parts += self._variables_of(value)
        if (attributes := _attributes_in_reach(value)) is not None:
            self._attributes += [(value, attributes)] * is_new
            parts += [(name, name, part) for name, part in attributes.items() if type(part) not in _ATOMS]
        if attributes and issubclass(kind, Module):
            # DeepSpeed's and torch's own modules are never entered, so nothing names their containers.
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

    def restore(self, spared_objects: set[int], spared_attributes: set[tuple[int, str]]) -> None:
        """Only what differs is written. What is spared, by its id, is other threads' to write."""
        for value, restore in reversed(self._restores):
            with never_failing("undoing a replay"):
                if not (id(value) in spared_objects and issubclass(type(value), CONTAINERS)):
                    restore()
        for owner, before in self._attributes:
            with never_failing("undoing a replay"):
                self._restore_attributes(owner, before, spared_attributes)
        for (_, name), (scope, before_if_any) in self._globals.items():
            if name not in self.left_alone:
                scope.update({name: before_if_any[0]}) if before_if_any else scope.pop(name, None)

    def _restore_attributes(
        self, owner: Any, before: Mapping[str, Any], spared: set[tuple[int, str]]
    ) -> None:
        kind, now = type(owner), _attributes_in_reach(owner) or {}
        is_shared = issubclass(kind, ModuleType | Tensor)
        restores_all = issubclass(kind, Module) or (self._assigns_any_name and not is_shared)
        for name in now.keys() | before.keys():
            is_same = name in now and name in before and now[name] is before[name]
            is_others = name in self.left_alone or (id(owner), name) in spared
            if is_same or is_others or not (restores_all or name in self.assigned):
                continue
            if issubclass(kind, type) and name in before:
                type.__setattr__(owner, name, before[name])
            elif issubclass(kind, type):
                type.__delattr__(owner, name)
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
    if kind is _CACHED_FUNCTION:
        return gc.get_referents(value)
    if kind is contextvars.ContextVar:
        return [value.get(None)]
    if issubclass(kind, weakref.ref):
        return [value()]
    if issubclass(kind, Tensor):
        return [kind, *gradient_hooks(value)]
    # torch wraps some hooks in an object of its own.
    table = attribute_table(value) or {} if callable(value) else {}
    return [kind, table.get("__wrapped__"), table.get("hook"), *members_of(value)]
