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


def is_being_traced() -> bool:
    """By `jit.trace`, `make_fx` or a function transform, which would record the guard's operations too."""
    is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
    has_proxies = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return is_transformed or has_proxies or torch._C._get_tracing_state() is not None


def is_batched(gradient: Tensor) -> bool:
    """As in a vectorized Jacobian."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(gradient) or functorch.is_functorch_wrapped_tensor(gradient)


def has_foreign_hooks(parameter: Tensor) -> bool:
    """Whether anyone but DeepSpeed and the guard hears of its gradient, and so could change it."""
    hooks = [*gradient_hooks(parameter), *(parameter._post_accumulate_grad_hooks or {}).values()]
    return any(
        not str(getattr(hook, "__module__", "")).startswith(("deepspeed.", "ds_guard.")) for hook in hooks
    )


def is_higher_order(operation: Any) -> bool:
    """Such as `cond` and `flex_attention`, which have no schema."""
    return isinstance(operation, torch._ops.HigherOrderOperator)


def name_of(operation: Any) -> str:
    return str(operation.name() if is_higher_order(operation) else operation.overloadpacket.__name__)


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
    return not is_higher_order(operation) and bool(operation._schema.is_mutable)


def written_arguments(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(operation._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def returns_new_memory(operation: Any) -> bool:
    if is_higher_order(operation):
        return True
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
