"""Follows non-finite values from operation to operation, back to the one that made them.

Only a value that reaches the loss or a gradient is blamed. Masks, and values that the model repairs,
lose their trail on the way.
"""

from __future__ import annotations

import enum
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from ds_guard.events.incident import Phase
from ds_guard.runtime.diagnosis.places import Place, Places
from ds_guard.runtime.diagnosis.rows import BatchLayout
from ds_guard.runtime.tensors.stats import extremes, stored_values
from ds_guard.runtime.tensors.trees import named_tensors, tensors_in

_UNWRITTEN = re.compile(r"empty|resize|^set_$|record_stream")
_READS_FEATURES = re.compile(r"mm$|conv|norm|linear|elu|silu|pow")
_OVERWRITES = ("copy_", "fill_", "zero_")


class Damage(enum.IntEnum):
    NONE = 0
    NEGATIVE_INF = 1
    INF = 2
    NAN = 3


def damage_of(tensor: Tensor) -> Damage:
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()):
        return Damage.NONE
    low, high = (bound.item() for bound in extremes(tensor))
    if math.isnan(high):
        return Damage.NAN
    return Damage.INF if high == math.inf else Damage.NEGATIVE_INF if low == -math.inf else Damage.NONE


@dataclass
class Culprit:
    order: int
    phase: Phase
    module: str | None
    detail: str
    source: str = ""
    samples: list[int] | None = None
    deliberate: bool = False
    """A -inf that was written, not computed: a mask."""
    from_peer: bool = False
    entered_a_module: bool = False
    stored: str | None = None
    """The weight or buffer that was non-finite before the pass began."""


def first_of(culprits: Iterable[Culprit | None]) -> Culprit | None:
    return min(filter(None, culprits), key=lambda culprit: culprit.order, default=None)


def _storage(tensor: Tensor) -> StorageWeakRef:
    """Views and tensors saved for backward are new objects, but they share this."""
    values = tensor if tensor.layout is torch.strided else stored_values(tensor)
    return StorageWeakRef(values.untyped_storage())


class Tracer(TorchDispatchMode):
    def __init__(self, model: Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = model
        self.places = Places(model)
        self.layout = BatchLayout()
        self.on_module_exit: Callable[[str, Module, Any], None] | None = None
        self._taints: dict[StorageWeakRef, Culprit] = {}
        self._communicated: set[StorageWeakRef] = set()
        self._order = itertools.count()
        self._paused = 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused += 1
        try:
            yield
        finally:
            self._paused -= 1

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        handles = []
        for name, module in self._model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                enter, leave = self._hooks_for(name)
                handles.append(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                handles.append(module.register_forward_hook(leave, always_call=True))
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def blame(self, tensor: Tensor) -> Culprit | None:
        """Who made this tensor non-finite; None if it is finite or only masked."""
        with self.paused():
            culprit = self._taints.get(_storage(tensor)) if damage_of(tensor) else None
        return None if culprit is None or culprit.deliberate else culprit

    def accuse(
        self, tensor: Tensor, phase: Phase, module: str | None, detail: str, rows: bool = True
    ) -> Culprit:
        """Start a trail at a tensor that no traced operation made."""
        with self.paused():
            samples = self.layout.bad_rows(tensor) if rows else []
            culprit = self._taints[_storage(tensor)] = Culprit(
                next(self._order), phase, module, detail, "", samples
            )
        return culprit

    def take_inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.layout = BatchLayout.of(args, kwargs)
        inputs = {**{f"argument {place + 1}": arg for place, arg in enumerate(args)}, **kwargs}
        with self.paused():
            for name, tensor in named_tensors(inputs):
                damage = damage_of(tensor)
                if damage and not (damage is Damage.NEGATIVE_INF and _looks_like_mask(name, tensor)):
                    self.accuse(tensor, "input", None, f"{name} holds {_word(damage)}")

    def _hooks_for(self, name: str) -> tuple[Callable[..., None], Callable[..., None]]:
        def enter(_module: Module, args: Any, kwargs: Any) -> None:
            self.places.stack.append(name)
            if self._taints:
                for culprit in filter(None, map(self.blame, tensors_in((args, kwargs)))):
                    culprit.entered_a_module = True

        def leave(module: Module, _args: Any, outputs: Any) -> None:
            with self.paused():
                if self._taints:
                    self._review_outputs(name, module, tensors_in(outputs))
                if self.on_module_exit and torch._C._current_autograd_node() is None:
                    self.on_module_exit(name, module, outputs)
            self.places.stack.pop()

        return enter, leave

    def _review_outputs(self, name: str, module: Module, outputs: list[Tensor]) -> None:
        blamed = [(tensor, culprit) for tensor in outputs if (culprit := self.blame(tensor))]
        for tensor, culprit in blamed:
            if culprit.module != name or culprit.phase != "forward":
                continue
            if culprit.samples is None:
                culprit.samples = self.layout.bad_rows(tensor)
            only_scalars = all(other.ndim == 0 for other, cause in blamed if cause is culprit)
            has_weights = any(True for _ in module.parameters(recurse=False))
            computes_loss = type(module).__name__.endswith("Loss") or (only_scalars and not has_weights)
            if computes_loss and not culprit.entered_a_module:
                culprit.phase = "loss"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        place = self.places.note_operation(name.strip("_"))
        if "c10d" in func.namespace:
            # The result may still be in flight, so it is judged where it is first used.
            self._communicated.update(map(_storage, tensors_in(args)))
            return func(*args, **kwargs)
        if func.is_view or _UNWRITTEN.search(name):
            return func(*args, **kwargs)
        inputs = tensors_in((args[1:] if name in _OVERWRITES else args, {**kwargs, "out": None}))
        # An in-place operation destroys its evidence, so that is read first.
        damaged = _damaged(inputs) if func._schema.is_mutable else None
        result = func(*args, **kwargs)
        for output, damage in _damaged(tensors_in(result)):
            damaged = _damaged(inputs) if damaged is None else damaged
            writes_mask = any(
                isinstance(arg, float) and arg == -math.inf for arg in (*args, *kwargs.values())
            )
            self._taints[_storage(output)] = self._explain(name, place, output, damage, damaged, writes_mask)
        return result

    def _explain(
        self,
        operation: str,
        place: Place,
        output: Tensor,
        damage: Damage,
        inputs: list[tuple[Tensor, Damage]],
        writes_mask: bool,
    ) -> Culprit:
        causes = [(harm, self._cause_of(tensor, harm, place)) for tensor, harm in inputs]
        # A -inf that an overflow left in a mask must not take the blame for a later NaN.
        causes.sort(key=lambda cause: (cause[1].deliberate, cause[0] is Damage.NEGATIVE_INF, cause[1].order))
        if causes:
            cause = causes[0][1]
            if not cause.deliberate or damage is Damage.NEGATIVE_INF:
                if cause.samples is None and not cause.deliberate and cause.module == place.module:
                    cause.samples = self._rows(output, place)
                return cause
            if _READS_FEATURES.search(operation):
                return Culprit(
                    cause.order,
                    cause.phase,
                    cause.module,
                    cause.detail,
                    cause.source,
                    self._rows(output, place),
                )
        differentiates = place.phase == "backward" and place.operation
        maker = f"the derivative of {place.operation}" if differentiates else operation.strip("_")
        detail = f"{maker} gave {_word(damage)}"
        if causes and re.search("softmax|attention", operation):
            detail += " for a row that is masked throughout"
        deliberate = writes_mask and damage is Damage.NEGATIVE_INF
        rows = None if deliberate else self._rows(output, place)
        return Culprit(next(self._order), place.phase, place.module, detail, place.source, rows, deliberate)

    def _cause_of(self, tensor: Tensor, damage: Damage, place: Place) -> Culprit:
        storage = _storage(tensor)
        if known := self._taints.get(storage):
            return known
        culprit = Culprit(
            next(self._order), place.phase, place.module, f"{_word(damage)} was put in", place.source
        )
        if stored := self._stored_name(tensor):
            culprit.stored, culprit.detail = stored, f"{stored} holds {_word(damage)}"
            culprit.deliberate = damage is Damage.NEGATIVE_INF and _looks_like_mask("", tensor)
            # Every row that meets a bad weight goes bad, so none is to blame.
            culprit.samples, culprit.entered_a_module = [], True
        elif storage in self._communicated:
            culprit.detail, culprit.from_peer = f"{_word(damage)} came from another rank", True
        else:
            culprit.deliberate = damage is Damage.NEGATIVE_INF
        return culprit

    def _stored_name(self, tensor: Tensor) -> str | None:
        """Weights are found by address, because ZeRO keeps them as views of one flat buffer."""
        if tensor.layout is not torch.strided:
            return None
        for name, stored in itertools.chain(self._model.named_parameters(), self._model.named_buffers()):
            if stored.layout is torch.strided and 0 <= tensor.data_ptr() - stored.data_ptr() < stored.nbytes:
                return name
        return None

    def _rows(self, output: Tensor, place: Place) -> list[int] | None:
        if place.phase == "backward":
            weights = self._model.get_submodule(place.module).parameters(recurse=False)
            if any(sorted(getattr(w, "ds_shape", w.shape)) == sorted(output.shape) for w in weights):
                return None
        return self.layout.bad_rows(output)


def _damaged(tensors: Iterable[Tensor]) -> list[tuple[Tensor, Damage]]:
    return [(tensor, damage) for tensor in tensors if (damage := damage_of(tensor))]


def _word(damage: Damage) -> str:
    return {Damage.NAN: "NaN", Damage.INF: "inf", Damage.NEGATIVE_INF: "-inf"}[damage]


def _looks_like_mask(name: str, tensor: Tensor) -> bool:
    return "mask" in name or "bias" in name or not stored_values(tensor).nan_to_num(neginf=0.0).any()
