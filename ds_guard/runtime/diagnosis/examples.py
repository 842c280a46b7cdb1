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
from ds_guard.runtime.callbacks import BackwardPass, Callback, ForwardCall
from ds_guard.runtime.collectives import own_rank
from ds_guard.runtime.diagnosis.batches import Batch, all_tracked
from ds_guard.runtime.diagnosis.held import held_calls
from ds_guard.runtime.diagnosis.rows import Rows, main_input, row_inputs
from ds_guard.runtime.failures import never_failing

MAX_EXAMPLES = 256
_MOST_SHARED_VALUES = 2**20
_BATCHES_AHEAD = 4
_TOKENS_SHOWN = 6
_guards_open = 0


@dataclass
class FaultyRow:
    rank: int
    row: int
    position: int | None
    values: dict[str, Tensor] = field(default_factory=dict)
    """Its part of each input, the main input first. On the host."""
    example: Example | None = None
    is_bad_in_data: bool = False


class _DrawnFor(NamedTuple):
    """The batch that the loop drew just before a forward call."""

    batch: Batch


class ExampleFinder(Callback):
    def __init__(self, adapter: EngineAdapter, settings: GuardConfig) -> None:
        global _guards_open
        _guards_open += 1
        self._adapter, self._settings = adapter, settings
        self._drawn: Batch | None = None
        if (loader := getattr(adapter.engine, "training_dataloader", None)) is not None:
            loaders.track_dataset(loader.dataset)

    def before_forward(self, call: ForwardCall) -> None:
        if not torch.is_grad_enabled():
            return
        for batches in all_tracked():
            # With `dispatch_batches`, the first rank draws for all.
            ranks = self._adapter.ranks.size if batches.size is None else 1
            batches.kept = (self._adapter.accumulation_steps + _BATCHES_AHEAD) * ranks
            if batches.drawn_since_forward:
                batches.is_drawn_ahead |= batches.drawn_since_forward > 1
                batches.drawn_since_forward = 0
                self._drawn = None if batches.is_drawn_ahead else batches.recent[-1]

    def before_backward(self, backward: BackwardPass) -> None:
        if self._drawn is not None:
            backward.note(_DrawnFor(self._drawn))
        self._drawn = None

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
                        self._find_by_values(row)
                        row.values = {}
            (found,) = ranks.share_from([ranks.leader], found)
        return found[:MAX_EXAMPLES]

    def _own_rows(self, backward: BackwardPass, rows: Rows) -> list[FaultyRow]:
        """Only those that this rank cannot name keep their values, for the leader to look for."""
        calls, _ = held_calls(backward)
        inputs = row_inputs(calls[0].args, calls[0].kwargs) if len(calls) == 1 else {}
        count = len(main_input(inputs)) if inputs else None
        drawn = next((one.batch for one in backward.notes(_DrawnFor)), None)
        faulty = []
        for number in [row for row in rows if count is None or row < count] or ([0] if count == 1 else []):
            values = {name: tensor[number].detach().cpu().clone() for name, tensor in inputs.items()}
            row = FaultyRow(own_rank(), number, rows.positions.get(number), values)
            self._find_by_values(row)
            if (
                row.example is None
                and drawn
                and len(calls) <= 1
                and _rows_of(drawn) == (count or _rows_of(drawn))
            ):
                self._name(row, drawn, number)
            if row.example or sum(map(Tensor.numel, values.values())) > _MOST_SHARED_VALUES:
                row.values = {}
            faulty.append(row)
        return faulty

    def _find_by_values(self, row: FaultyRow) -> None:
        if row.example or not row.values:
            return
        main, *others = row.values.values()
        matches = [
            (
                sum(any(_is_same(one, theirs) for theirs in _row_of(batch, number)) for one in others),
                number == row.row,
                batch.serial,
                number,
                batch,
            )
            for batches in all_tracked()
            for batch in batches.recent
            for number in range(_rows_of(batch))
            if any(_is_same(main, theirs) for theirs in _row_of(batch, number))
        ]
        if matches:
            *_, number, batch = max(matches, key=lambda match: match[:4])
            self._name(row, batch, number)

    def _name(self, row: FaultyRow, batch: Batch, number: int) -> None:
        row.is_bad_in_data = not all(
            bool(one.isfinite().all()) for one in _row_of(batch, number) if one.is_floating_point()
        )
        row.example = example = Example(rank=row.rank, row=row.row, position=row.position)
        rows, count = _rows_of(batch), len(batch.indices or ())
        tokens = next(
            (one for one in row.values.values() if one.ndim == 1 and one.dtype is torch.int64), None
        )
        start, end, part = _bounds(row)
        if row.position is not None:
            example.position = max(0, row.position - start)
        if batch.first_place is not None:
            example.index, example.is_from_stream, example.part = batch.first_place + number, True, part
        elif batch.indices is not None:
            place = None
            if rows == 1 < count:
                place, example.part = _place_in_flattened(
                    batch, part if part is not None or row.position is None else 0
                )
            elif rows == count:
                place, example.part = number, part
            elif rows == 2 * count and any("completion_mask" in name for name in batch.tensors):
                place, example.side = number % count, "chosen" if number < count else "rejected"
            if place is not None:
                example.index = example.loader_index = batch.indices[place]
                example.dataset_size = batch.source.size
        source, own_tokens = batch.source, None if tokens is None else tokens[start:end]
        if source.original_index and example.index is not None:
            example.index = source.original_index(
                example.index, own_tokens if row.position is not None else None
            )
        if (
            self._settings.show_tokens
            and source.tokenizer
            and own_tokens is not None
            and example.position is not None
        ):
            example.text = _text_around(source.tokenizer, own_tokens.tolist(), example.position)


def _rows_of(batch: Batch) -> int:
    inputs = row_inputs([batch.tensors], {})
    return len(main_input(inputs)) if inputs else 0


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


def _bounds(row: FaultyRow) -> tuple[int, int | None, int | None]:
    """Where the faulty example lies in its row, and in a packed row, how many stand before it."""
    by_name = {name.rpartition(".")[2]: values for name, values in row.values.items() if values.ndim == 1}
    mask, positions = by_name.get("attention_mask"), by_name.get("position_ids")
    padding = int((mask.cumsum(0) == 0).sum()) if mask is not None and not mask.is_floating_point() else 0
    starts = (
        []
        if positions is None
        else [at for at in (positions == 0).nonzero().flatten().tolist() if at >= padding]
    )
    if len(starts) < 2 or row.position is None:
        return padding, None, None
    part = max(0, sum(start <= row.position for start in starts) - 1)
    return starts[part], [*starts, None][part + 1], part


def _place_in_flattened(batch: Batch, part: int | None) -> tuple[int | None, int | None]:
    """A batch without padding is one row. Each of its examples may itself be a pack of several."""
    if part is None or not any(name.endswith("position_ids") for name in batch.tensors):
        return None, None
    for place, index in enumerate(batch.indices or ()):
        item = batch.source.dataset[index]
        parts = len(item["seq_lengths"]) if isinstance(item, dict) and "seq_lengths" in item else 1
        if part < parts:
            return place, part if parts > 1 else None
        part -= parts
    return None, None


def _text_around(tokenizer: object, tokens: list[int], position: int) -> str:
    decode = getattr(tokenizer, "decode")  # noqa: B009  (any object with this method will do)
    before, after = (
        tokens[max(0, position - _TOKENS_SHOWN) : position],
        tokens[position + 1 :][:_TOKENS_SHOWN],
    )
    return f"{decode(before)}[[{decode(tokens[position : position + 1])}]]{decode(after)}"
