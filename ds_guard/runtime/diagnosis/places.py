"""Knows which module and source line the running operation belongs to, in forward and in backward."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from types import FrameType
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ds_guard.runtime.adapters import autograd

_LIBRARIES = ("torch", "deepspeed", "ds_guard")


class Place(NamedTuple):
    """Where an operation ran."""

    phase: Literal["forward", "backward"]
    module: str
    source: str
    """`file:line` in the model's own code. For backward, the forward line that is being differentiated."""
    operation: str = ""
    """The forward operation; in backward too."""


@functools.cache
def _library_folders() -> tuple[str, ...]:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    return tuple(os.path.dirname(file) + os.sep for file in files if file)


def _model_source() -> str:
    frame: FrameType | None = inspect.currentframe()
    folders = _library_folders()
    while frame is not None and frame.f_code.co_name != "_run_forward":
        if not frame.f_code.co_filename.startswith(folders):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


class Places:
    """`stack` holds the names of the modules that are running."""

    def __init__(self, model: Module) -> None:
        self.stack: list[str] = []
        self._owners = {id(p): name.rpartition(".")[0] for name, p in model.named_parameters()}
        self._by_node: dict[int, Place] = {}
        self._last_backward = Place("backward", "", "")

    def owner_of(self, parameter: Tensor) -> Place:
        return Place("backward", self._owners.get(id(parameter), ""), "")

    def note_operation(self, name: str) -> Place:
        node = autograd.running_node()
        # Activation checkpointing runs forward code inside a backward node, with gradients switched on.
        if node is None or self.stack or torch.is_grad_enabled():
            module = self.stack[-1] if self.stack else self._last_backward.module
            place = Place("forward", module, _model_source(), name)
            # Autograd has numbered this operation's node just before the operation runs.
            self._by_node.setdefault(autograd.next_node_number() - 1, place)
            return place
        if hasattr(node, "variable"):
            return self.owner_of(node.variable)
        if (forward := self._by_node.get(autograd.node_number(node))) is not None:
            # A custom function is one node, however many operations its forward ran.
            custom = isinstance(node, torch.autograd.function.BackwardCFunction)
            operation = node.name().removesuffix("Backward") if custom else forward.operation
            self._last_backward = forward._replace(phase="backward", operation=operation)
        return self._last_backward
