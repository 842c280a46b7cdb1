"""Calls a function with a module if the script imports that module later."""

from __future__ import annotations

import importlib.abc
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from ds_guard.runtime.adapters.patching import Patches


def call_on_import(patches: Patches, names: Collection[str], then: Callable[[ModuleType], None]) -> None:
    """Call `then` with each of these modules that is imported before the patches are undone."""
    sys.meta_path.insert(0, finder := LateImports(names, then))
    patches.on_undo(lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None)


class LateImports(importlib.abc.MetaPathFinder):
    """Belongs at the front of `sys.meta_path`. It leaves the finding to the other finders there."""

    def __init__(self, names: Collection[str], then: Callable[[ModuleType], None]) -> None:
        self._names = names
        self._then = then
        self._asking = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another finder of this kind would ask this one in turn.
        if name not in self._names or getattr(self._asking, name, False):
            return None
        setattr(self._asking, name, True)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            setattr(self._asking, name, False)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # an archive has one loader for all its modules
                self._then(module)

        spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec
