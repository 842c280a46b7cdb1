"""Finds the objects of a framework that are among the callers, since it hands them to no callback."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any


def calling_methods(module: str, name: str) -> Iterator[Mapping[str, Any]]:
    """The variables of this class's running methods, innermost first."""
    kind, frame = getattr(sys.modules.get(module), name, None), inspect.currentframe()
    while kind and frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), kind):
            yield frame.f_locals
        frame = frame.f_back


def calling(module: str, name: str) -> Any:
    return next((variables["self"] for variables in calling_methods(module, name)), None)
