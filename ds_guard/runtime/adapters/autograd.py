"""What torch's autograd engine and dispatcher tell only through private names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ds_guard.runtime.adapters.patching import do_nothing

__all__ = ["TorchDispatchMode"]


def running_node() -> Any:
    """The autograd node that is being evaluated; None outside a backward pass."""
    return torch._C._current_autograd_node()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_accumulating() -> bool:
    """Within a parameter's hook: whether its gradient will be kept, as under `autograd.grad` it is not."""
    node = running_node()
    try:
        return node is None or bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        return False


def at_end_of_backward(action: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)


def next_node_number() -> int:
    """Autograd numbers nodes in the order in which one thread makes them."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def nodes_behind(tensors: Iterable[Tensor], since: int = 0) -> Iterator[Any]:
    """The graph of these tensors, without its leaves. Nodes older than `since` are given, but not entered."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and not hasattr(node, "variable"):
            seen.add(node)
            yield node
            if node_number(node) >= since:
                waiting += [earlier for earlier, _ in node.next_functions]


def version_of(tensor: Tensor) -> int:
    """Goes up with each change in place that autograd knows of."""
    return tensor._version


def gradient_hooks(tensor: Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def mute_hook(stack: ExitStack, table: Any, key: int) -> None:
    if table and key in table:
        stack.callback(table.__setitem__, key, table[key])
        table[key] = do_nothing


def set_gradient_aside(stack: ExitStack, leaf: Tensor) -> None:
    """Until `stack` closes, the leaf has no gradient, and nobody hears when it gets one."""
    table = leaf._post_accumulate_grad_hooks
    for key in list(table or ()):
        mute_hook(stack, table, key)
    stack.callback(setattr, leaf, "grad", leaf.grad)
    leaf.grad = None


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def writes_in_place(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def written_arguments(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(operation._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def returns_new_memory(operation: Any) -> bool:
    # `_unsafe_view` shares its input's memory, and does not say so.
    declared = all(result.alias_info is None for result in operation._schema.returns)
    return declared and "unsafe" not in operation.__name__


def group_of_collective(args: Sequence[Any]) -> list[int] | None:
    """The global ranks of the process group among an operation's arguments."""
    distributed: Any = torch.distributed
    for argument in args:
        if isinstance(argument, torch.ScriptObject) and argument._type().name() == "ProcessGroup":  # type: ignore[attr-defined]
            argument = distributed.ProcessGroup.unbox(argument)
        if isinstance(argument, distributed.ProcessGroup):
            return list(distributed.get_process_group_ranks(argument))
    # Functional collectives give the group's name last.
    if args and isinstance(args[-1], str):
        return group_of_collective([distributed.distributed_c10d._resolve_process_group(args[-1])])
    return None
