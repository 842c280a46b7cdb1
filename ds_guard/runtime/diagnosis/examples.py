"""Names the dataset's examples that stand in the faulty rows of a micro-batch.

Trainers draw batches ahead, split them and reorder their rows, so a row is found by its values. Where the
loop has changed those, it is found by order, if the loop has always drawn one batch for each forward call.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ds_guard.config.guard_config import GuardConfig
from ds_guard.events.incident import Example
from ds_guard.runtime.adapters import loaders
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.callbacks import BackwardPass, Callback, ForwardCall, Step
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.data.batches import Batch, Batches, all_tracked
from ds_guard.runtime.data.rows import MAX_SAMPLES, Rows, main_input, row_inputs
from ds_guard.runtime.diagnosis.example_places import identify
from ds_guard.runtime.diagnosis.held import held_calls
from ds_guard.runtime.diagnosis.likeness import nearest
from ds_guard.runtime.failures import never_failing
from ds_guard.runtime.reporting.recorder import Recorder

_MOST_SHARED_VALUES = 2**20
_BATCHES_AHEAD = 4
_guards_open = 0


@dataclass
class FaultyRow:
    rank: int
    row: int
    position: int | None
    is_singled_out: bool
    """False where the fault shows in all rows of the micro-batch, or in none."""
    is_only_a_guess: bool = False
    """The fault shows in no row, and this one just tells whether the batch is known."""
    values: dict[str, Tensor] = field(default_factory=dict)
    """Its part of each input, the main input first. On the host."""
    example: Example | None = None


class _DrawnFor(NamedTuple):
    """The batch that the loop drew just before a forward call."""

    batch: Batch


class ExampleFinder(Callback):
    def __init__(self, adapter: EngineAdapter, settings: GuardConfig, recorder: Recorder) -> None:
        global _guards_open
        _guards_open += 1
        self._adapter, self._settings = adapter, settings
        self._recorder: Recorder | None = recorder
        """Until the first step has shown whether the loaders can be followed."""
        self._source: Batches | None = None
        self._drawn: Batch | None = None
        if loaders.is_loader(loader := getattr(adapter.engine, "training_dataloader", None)):
            loaders.track_loader(loader, is_trained_on=True)

    def before_forward(self, call: ForwardCall) -> None:
        if not torch.is_grad_enabled():
            return
        newest = None
        for batches in all_tracked():
            # With `dispatch_batches`, the first rank draws for all.
            ranks = self._adapter.ranks.size if batches.size is None else 1
            batches.kept = (self._adapter.accumulation_steps + _BATCHES_AHEAD) * ranks
            batches.max_bytes = self._settings.max_held_bytes
            if batches.drawn_since_forward:
                batches.is_drawn_ahead |= batches.drawn_since_forward > 1
                batches.drawn_since_forward = 0
                if newest is None or batches.recent[-1].serial > newest.serial:
                    newest = batches.recent[-1]
        if newest is not None:
            self._source, self._drawn = newest.source, None if newest.source.is_drawn_ahead else newest

    def before_backward(self, backward: BackwardPass) -> None:
        if self._source is not None:
            self._source.is_trained_on = True
        if self._drawn is not None:
            backward.note(_DrawnFor(self._drawn))
        self._drawn = None

    def before_update(self, step: Step) -> None:
        recorder, self._recorder = self._recorder, None
        asked = [one for one in all_tracked() if one.is_asked_for] if recorder else []
        latest = [one.recent[-1] for one in all_tracked() if one.recent] if asked else []
        if recorder and asked and not any(one.indices or one.first_place is not None for one in latest):
            recorder.warn(
                "the loader cannot be tracked, so no example is named or quarantined: it must draw indices "
                "in order, through torch's or torchdata's iterator, and be tracked before its loop begins"
            )

    def after_update(self, step: Step) -> None:
        if step.incident is None and (source := self._source) and len(source.recent) > source.is_drawn_ahead:
            source.healthy = source.recent[-1 - source.is_drawn_ahead]

    def close(self) -> None:
        global _guards_open
        _guards_open -= 1
        if not _guards_open:
            loaders.stop_tracking()

    def find(self, sources: Sequence[int], backward: BackwardPass | None, rows: Rows) -> list[FaultyRow]:
        """The faulty rows of the `sources`, each of which gives its own. All ranks must call it."""
        ranks, own = self._adapter.ranks, list[FaultyRow]()
        if own_rank() in sources and backward is not None:
            with never_failing("finding the example"):
                own = self._own_rows(backward, rows)
        found = [row for theirs in ranks.share_from(sources, own) for row in theirs]
        if any(row.values for row in found):
            if own_rank() == ranks.leader:
                with never_failing("finding the example"):
                    for row in found:
                        if match := _by_values(row):
                            self._name(row, *match, is_unchanged=True)
                for row in found:
                    row.values = {}
            (found,) = ranks.share_from([ranks.leader], found)
        return found

    def _own_rows(self, backward: BackwardPass, rows: Rows) -> list[FaultyRow]:
        """Only those that this rank cannot name keep their values, for the leader to look for."""
        calls, _ = held_calls(backward)
        inputs = row_inputs(calls[0].args, calls[0].kwargs) if len(calls) == 1 else {}
        drawn = next((one.batch for one in backward.notes(_DrawnFor) if len(calls) <= 1), None)
        count = len(main_input(inputs)) if inputs else drawn.rows if drawn else 0
        drawn = drawn if drawn and drawn.rows == count else None
        numbers = [row for row in rows if row < count] or ([0] if count == 1 else [])
        is_singled_out = 0 < len(numbers) < min(count, MAX_SAMPLES)

        def row_at(number: int) -> FaultyRow:
            values = {name: tensor[number].detach().cpu().clone() for name, tensor in inputs.items()}
            return FaultyRow(own_rank(), number, rows.positions.get(number), is_singled_out, values=values)

        # A mean over the batch spreads one example's NaN to all, and a loop that mixes rows to some.
        is_changed = bool(drawn and numbers) and not all(
            _by_values(row_at(one), drawn) for one in numbers[:4]
        )
        with_nan = []
        if count > 1 and (is_changed or not is_singled_out):
            batch, _ = (drawn, 0) if is_changed else _by_values(row_at(0)) or (drawn, 0)
            with_nan = _rows_with_nan(batch)[:MAX_SAMPLES] if batch and batch.rows == count else []
            numbers = with_nan or numbers
        faulty = [row_at(number) for number in numbers or range(min(count, 1))]
        for row in faulty:
            row.is_only_a_guess = not numbers
            if not (is_changed and with_nan) and (match := _by_values(row, drawn)):
                self._name(row, *match, is_unchanged=True)
            elif drawn:
                number = row.row if with_nan else _most_alike(row, drawn)
                self._name(row, drawn, number, is_unchanged=False)
                if row.example and number != row.row and not row.example.holds_nan:
                    row.example.is_cause = False  # only its likeness speaks for it
            if row.example or sum(map(Tensor.numel, row.values.values())) > _MOST_SHARED_VALUES:
                row.values = {}
        return faulty

    def _name(self, row: FaultyRow, batch: Batch, number: int, is_unchanged: bool) -> None:
        example = Example(rank=row.rank, row=row.row, position=row.position)
        example.holds_nan = number in _rows_with_nan(batch)
        identify(example, batch, number, row.values, self._settings.show_tokens)
        if not batch.source.is_shared and example.loader_index is not None and self._adapter.ranks.size > 1:
            example.dataset_rank = own_rank()
        is_alone_and_finite = batch.rows == 1 and all(
            bool(one.isfinite().all()) for one in row.values.values()
        )
        is_told_apart = row.is_singled_out or is_unchanged or is_alone_and_finite
        example.is_cause = example.holds_nan or (
            example.is_cause and is_told_apart and not _is_in_added_tokens(row, batch)
        )
        row.example = example


def examples_of(found: Sequence[FaultyRow]) -> list[Example]:
    """Each example once, though it may fill several rows."""
    examples = dict[object, Example]()
    for row in found:
        if (one := row.example) and not row.is_only_a_guess:
            place = (one.rank, one.row) if one.loader_index is None else (one.dataset_rank, one.loader_index)
            examples.setdefault((one.loader_index is None, place, one.part, one.side), one)
    has_nan = any(one.holds_nan for one in examples.values())
    return [one for one in examples.values() if one.is_cause or not has_nan]


def _most_alike(row: FaultyRow, drawn: Batch) -> int:
    """Its own place, unless the loop has both moved the row and changed a little of it."""
    seen = next(iter(row.values.values()), None)
    found = None if seen is None else nearest(seen, main_input(row_inputs([drawn.tensors], {})).unbind())
    return row.row if found is None else found


def _by_values(row: FaultyRow, drawn: Batch | None = None) -> tuple[Batch, int] | None:
    """Of equal rows, the one whose other tensors agree, or hold a NaN that the model was not shown."""
    if not row.values:
        return None
    main, *others = row.values.values()

    def likelihood(match: tuple[Batch, int]) -> tuple[int, ...]:
        batch, number = match
        agreeing = sum(any(_is_same(one, theirs) for theirs in _row_of(batch, number)) for one in others)
        return agreeing, batch is drawn, number in _rows_with_nan(batch), number == row.row, batch.serial

    matches = [
        (batch, number)
        for batches in all_tracked()
        for batch in batches.recent
        for number in range(batch.rows)
        if any(_is_same(main, theirs) for theirs in _row_of(batch, number))
    ]
    return max(matches, key=likelihood, default=None)


def _rows_with_nan(batch: Batch) -> list[int]:
    """Or with inf. A -inf is a mask as a rule, and a NaN that healthy batches have is a missing label."""
    healthy = batch.source.healthy.tensors if batch.source.healthy else {}
    is_bad = torch.zeros(batch.rows, dtype=torch.bool)
    for name, tensor in batch.tensors.items():
        has_rows = tensor.ndim and len(tensor) == len(is_bad) and tensor.layout is torch.strided
        if has_rows and tensor.is_floating_point() and not (name in healthy and _is_bad(healthy[name]).any()):
            is_bad |= _is_bad(tensor).unsqueeze(-1).flatten(1).any(dim=1).cpu()
    return is_bad.nonzero().flatten().tolist()


def _is_bad(tensor: Tensor) -> Tensor:
    return tensor.isnan() | tensor.isposinf()


def _is_in_added_tokens(row: FaultyRow, batch: Batch) -> bool:
    """As in a sampled completion, which will be another one next time."""
    seen, drawn = next(iter(row.values.values()), None), main_input(row_inputs([batch.tensors], {}))[0]
    if (
        seen is None
        or not seen.ndim == drawn.ndim == 1
        or len(seen) <= len(drawn)
        or seen.is_floating_point()
    ):
        return False
    return row.position is None or row.position >= len(drawn)


def _row_of(batch: Batch, number: int) -> Iterator[Tensor]:
    return (tensor[number].cpu() for tensor in batch.tensors.values() if tensor.ndim and len(tensor) > number)


def _is_same(seen: Tensor, drawn: Tensor) -> bool:
    """The loop may have cast the row, cut its tokens short or added to them, and the guard masks bad ones."""
    if seen.is_floating_point() != drawn.is_floating_point() or not seen.numel() or not drawn.numel():
        return False
    if not seen.is_floating_point():
        if seen.ndim == drawn.ndim == 1:
            seen, drawn = seen[: len(drawn)], drawn[: len(seen)]
        return seen.shape == drawn.shape and bool((seen == drawn).all())
    if seen.numel() != drawn.numel():
        return False
    drawn = drawn.reshape(seen.shape).to(seen.dtype)
    is_finite = drawn.isfinite()
    is_masked = (seen == 0) & ~(is_finite.all(-1, keepdim=True) if seen.ndim > 1 else is_finite)
    return bool(((seen == drawn) | (seen.isnan() & drawn.isnan()) | is_masked).all())
