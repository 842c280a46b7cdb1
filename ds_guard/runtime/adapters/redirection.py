"""Calls of a model that run another of its methods. Lightning sends `training_step` through DeepSpeed so."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn import Module

from ds_guard.runtime.adapters.patching import Patches, do_nothing


def redirected_method(model: Module) -> str | None:
    """The method that the next call of the model will run in place of `forward`."""
    forward: Any = vars(model).get("forward")
    names = getattr(getattr(forward, "__code__", None), "co_freevars", ())
    if "method_name" not in names or forward.__name__ != "wrapped_forward":
        return None
    return str(forward.__closure__[names.index("method_name")].cell_contents)


@contextmanager
def redirecting(model: Module, method: str | None) -> Iterator[None]:
    """The call still goes through the model's hooks, which ZeRO-3 needs. What it logs is dropped."""
    with Patches() as once, Patches() as patches:

        def forward(*args: Any, **kwargs: Any) -> Any:
            once.undo()
            return getattr(model, method or "forward")(*args, **kwargs)

        if method:
            once.set(model, "forward", forward)
            patches.set(model, "log", do_nothing)
            patches.set(model, "log_dict", do_nothing)
        yield
