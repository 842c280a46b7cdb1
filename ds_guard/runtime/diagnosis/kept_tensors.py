"""Finds the tensors that a model keeps in plain attributes, such as a hidden state or an auxiliary loss."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Module

_MAX_PER_CONTAINER = 256


def kept_tensors(model: Module) -> Iterator[tuple[str, str, Tensor]]:
    """Module, attribute and floating-point tensor. Parameters and buffers are not among them."""
    own = vars(Module()).keys()
    for module_name, module in model.named_modules():
        for name, value in list(vars(module).items()):
            if name in own:
                continue
            members = (
                value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            )
            for member in itertools.islice(members, _MAX_PER_CONTAINER):
                if type(member) is Tensor and member.is_floating_point() and member.layout is torch.strided:
                    yield module_name, name, member
