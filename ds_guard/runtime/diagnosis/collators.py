"""Sees through a collator of the user's own, which may reorder, transpose, pad or mix a batch's examples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ds_guard.runtime.data.batches import Batch
from ds_guard.runtime.data.rereading import collate_again, has_own_collator
from ds_guard.runtime.data.rows import row_inputs
from ds_guard.runtime.diagnosis.likeness import distance, nearest
from ds_guard.runtime.tensors.randomness import randomness_kept
from ds_guard.runtime.tensors.trees import named_tensors

Tensors = dict[str, Tensor]


@dataclass
class Collation:
    """A batch, beside what the collator makes of its examples when they are read once more."""

    batch: Batch
    main: str
    alone: list[Tensors]
    """Each example as a batch of one."""
    keeps_order: bool

    @classmethod
    def of(cls, batch: Batch) -> Collation | None:
        """None for a stock collator, and for one that cannot take a single example."""
        source, inputs = batch.source, row_inputs([batch.tensors], {})
        if (
            batch.collation is None
            and batch.indices
            and inputs
            and source.can_collate_again
            and has_own_collator(source)
        ):
            tensor = next(iter(inputs.values()))
            with randomness_kept(tensor.device, with_host=True):
                try:
                    batches = collate_again(source, batch.indices)
                except Exception:
                    source.can_collate_again = False
                    return None
            forward, backward, *alone = (dict(named_tensors(one, enter_objects=True)) for one in batches)
            main = next(name for name, one in batch.tensors.items() if one is tensor)
            keeps_order = _is_in_order(forward, alone) and _is_in_order(backward, alone[::-1])
            batch.collation = cls(batch, main, alone, keeps_order)
        found: Collation | None = batch.collation
        return found

    @property
    def has_examples_in_columns(self) -> bool:
        shapes = [one[self.main].shape for one in self.alone if self.main in one]
        return (
            self.batch.tensors[self.main].shape[1:2] == (len(self.alone),)
            and all(shape[1:2] == (1,) for shape in shapes)
            and any(shape[0] > 1 for shape in shapes)
        )

    def place_of(self, number: int, axis: int = 0) -> int | None:
        """Which example stands in that row, or column."""
        sizes = {}
        for place, alone in enumerate(self.alone):
            held = [
                name for name, one in alone.items() if _holds(self.batch.tensors.get(name), one, number, axis)
            ]
            if self.main in held:
                sizes[place] = sum(alone[name].numel() for name in held)
        if sizes:
            return max(sizes, key=lambda place: (sizes[place], place == number))
        # The example is read differently each time.
        whole = self.batch.tensors[self.main]
        if self.keeps_order and axis == 0 and len(whole) == len(self.alone):
            return number
        return nearest(whole.select(axis, number), [_only(one.get(self.main), axis) for one in self.alone])

    def is_certain(self, number: int, place: int, axis: int = 0) -> bool:
        """Whether the example's values or the collator's order show its place, and not just a likeness."""
        whole, alone = self.batch.tensors[self.main], self.alone[place].get(self.main)
        is_in_order = self.keeps_order and axis == 0 and len(whole) == len(self.alone)
        return is_in_order or (alone is not None and _holds(whole, alone, number, axis))

    def is_padding(self, number: int, place: int, position: int) -> bool:
        row, own = self.batch.tensors[self.main][number], _only(self.alone[place].get(self.main), 0)
        if own is None or not own.ndim or distance(row, own):
            return False
        start = len(row) - len(own) if distance(row[: len(own)], own) else 0
        return not start <= position < start + len(own)

    def is_finite_alone(self, place: int) -> bool:
        floats = (one for one in self.alone[place].values() if one.is_floating_point())
        return not any(bool((one.isnan() | one.isposinf()).any()) for one in floats)


def _only(tensor: Tensor | None, axis: int) -> Tensor | None:
    is_single = tensor is not None and axis < tensor.ndim and tensor.shape[axis] == 1
    return tensor.select(axis, 0) if tensor is not None and is_single else None


def _holds(whole: Tensor | None, alone: Tensor, number: int, axis: int) -> bool:
    """Whether that row is one that the example gives by itself."""
    if whole is None or not axis < alone.ndim == whole.ndim or number >= whole.shape[axis]:
        return False
    return any(not distance(whole.select(axis, number), one) for one in alone.unbind(axis)[:8])


def _is_in_order(together: Tensors, alone: Sequence[Tensors]) -> bool:
    """The first and the last rows show any sorting, and a large batch has too many to compare each."""
    rows = {*range(len(alone))[:4], *range(len(alone))[-4:]}
    for name, whole in together.items():
        if whole.shape[:1] == (len(alone),):
            examples = [_only(one.get(name), 0) for one in alone]
            if any(nearest(whole[row], examples) not in (row, None) for row in rows):
                return False
    return True
