"""The private parts of torch's modules: their buffers, their hooks, and how they are called."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ds_guard.runtime.adapters.patching import Patches

AfterCall = Callable[[Any], None]
BeforeCall = Callable[[str, Module, tuple[Any, ...], dict[str, Any]], AfterCall]
"""Given a module's name, the module and its inputs. What it returns gets the outputs; None after an error."""

CALLED_BY_TORCH = (
    "_modules",
    "_buffers",
    "_parameters",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)
"""The attributes that torch itself uses when a module is called."""


def buffer_table(module: Module) -> dict[str, Tensor | None]:
    return module._buffers


def is_persistent(module: Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def has_backward_hooks(module: Module) -> bool:
    """Other than DeepSpeed's own."""
    hooks = [*module._backward_hooks.values(), *module._backward_pre_hooks.values()]
    return any(not str(getattr(hook, "__module__", "")).startswith("deepspeed.") for hook in hooks)


def global_hooks() -> list[Any]:
    tables = vars(torch.nn.modules.module).items()
    return [table for name, table in tables if name.startswith("_global_") and isinstance(table, dict)]


def uncompiled_modules(model: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """The modules that Python calls. A compiled or scripted one is given, but nothing inside it."""
    yield prefix, model
    compiled_call = model._compiled_call_impl
    is_compiled = compiled_call is not None and not hasattr(compiled_call, "watches_calls")
    if not (is_compiled or "_orig_mod" in model._modules or isinstance(model, torch.jit.ScriptModule)):
        for name, child in model.named_children():
            yield from uncompiled_modules(child, f"{prefix}.{name}" if prefix else name)


def watch_calls(patches: Patches, modules: Iterator[tuple[str, Module]], before: BeforeCall) -> None:
    """Tell `before` of each call of these modules.

    Hooks would not do: they make compiled code compile again, scripted modules refuse them, and copies of the
    model inherit them. The slot that `Module.compile` fills has none of these faults.
    """
    from torch._dynamo.eval_frame import skip_code

    before = torch.compiler.disable(before)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def finish(after: AfterCall, outputs: Any) -> None:
        after(outputs)

    def watched(name: str, module: Module) -> Callable[..., Any]:
        inner = module._compiled_call_impl or module._call_impl

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return inner(*args, **kwargs)
            after, outputs = before(name, module, args, kwargs), None
            try:
                outputs = inner(*args, **kwargs)
            finally:
                finish(after, outputs)
            return outputs

        # After a graph break the compiler would take this frame for the model's own.
        skip_code(call.__code__)
        if module._compiled_call_impl is None or hasattr(inner, "watches_calls"):
            call.watches_calls = True  # type: ignore[attr-defined]
        return call

    for name, module in {id(module): (name, module) for name, module in list(modules)[::-1]}.values():
        patches.set(module, "_compiled_call_impl", watched(name, module))


def can_run_uncompiled() -> bool:
    """torch 2.5 cannot switch the compiler off for a while, which matters once it has compiled something."""
    from torch._dynamo.utils import counters

    return hasattr(torch.compiler, "set_stance") or not counters["frames"]


def running_uncompiled() -> AbstractContextManager[Any]:
    """Compiled code that met a dispatch mode would stay uncompiled for the rest of the run."""
    return (
        torch.compiler.set_stance("force_eager") if hasattr(torch.compiler, "set_stance") else nullcontext()
    )
