"""Says which of a batch's examples stands in a row: through packs, pairs and a collator's own order."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ds_guard.events.incident import Example
from ds_guard.runtime.diagnosis.batches import Batch
from ds_guard.runtime.diagnosis.randomness import randomness_kept
from ds_guard.runtime.diagnosis.rows import row_inputs
from ds_guard.runtime.tensors.trees import named_tensors

_TOKENS_SHOWN = 6
_ROWS_THAT_PROVE_THE_ORDER = 16


def identify(
    example: Example, batch: Batch, number: int, values: Mapping[str, Tensor], show_tokens: bool
) -> None:
    """Completes an example that has its position in row `number`, of which the model saw the `values`."""
    source, position = batch.source, example.position
    start, end, part = _bounds(values, position)
    example.position = None if position is None else max(0, position - start)
    tokens = next(
        (one[start:end] for one in values.values() if one.ndim == 1 and one.dtype is torch.int64), None
    )
    if batch.first_place is not None:
        example.index, example.is_from_stream, example.part = batch.first_place + number, True, part
    elif batch.indices is not None:
        rows, count, place = batch.rows, len(batch.indices), None
        if _has_examples_in_columns(batch):
            place = None if position is None else _before_collating(batch, position, axis=1)
            example.position, tokens = number, None
        elif rows == 1 < count:
            place, example.part = _place_in_flattened(batch, None if position is None else part or 0)
        elif rows == count:
            place, example.part = _before_collating(batch, number, axis=0), part
        elif rows == 2 * count and any("completion_mask" in name for name in batch.tensors):
            place, example.side = number % count, "chosen" if number < count else "rejected"
        if place is not None:
            example.index = example.loader_index = batch.indices[place]
            example.dataset_size = source.size
    if source.original_index and example.index is not None:
        example.index = source.original_index(example.index, None if position is None else tokens)
    if show_tokens and source.tokenizer and tokens is not None and example.position is not None:
        example.text = _text_around(source.tokenizer, tokens.tolist(), example.position)


def _alone(batch: Batch) -> list[dict[str, Tensor]]:
    """Nothing where the collator is known to keep the order, or cannot take a single example."""
    source = batch.source
    if batch.alone is None:
        batch.alone = []
        if source.read_alone and source.rows_found_in_order < _ROWS_THAT_PROVE_THE_ORDER:
            with randomness_kept(next(iter(batch.tensors.values())).device, with_host=True):
                try:
                    read = source.read_alone(batch.indices or ())
                except Exception:
                    read, source.read_alone = [], None
            batch.alone = [dict(named_tensors(one, enter_objects=True)) for one in read]
    return batch.alone


def _main_name(batch: Batch) -> str | None:
    main = next(iter(row_inputs([batch.tensors], {}).values()), None)
    return next((name for name, tensor in batch.tensors.items() if tensor is main), None)


def _has_examples_in_columns(batch: Batch) -> bool:
    name = _main_name(batch)
    if name is None or batch.tensors[name].shape[1:2] != (len(batch.indices or ()),):
        return False
    shapes = [one[name].shape for one in _alone(batch) if name in one]
    return all(shape[1:2] == (1,) for shape in shapes) and any(shape[0] > 1 for shape in shapes)


def _before_collating(batch: Batch, number: int, axis: int) -> int:
    """An example that is read differently each time matches no row, and is taken to have kept its place."""
    main, sizes = _main_name(batch), {}
    for place, alone in enumerate(_alone(batch)):
        held = [name for name, one in alone.items() if _holds(batch.tensors.get(name), one, number, axis)]
        if main in held:
            sizes[place] = sum(alone[name].numel() for name in held)
    place = max(sizes, key=lambda place: (sizes[place], place == number), default=number)
    if sizes:
        batch.source.rows_found_in_order += 1 if place == number and axis == 0 else -math.inf
    return place


def _holds(whole: Tensor | None, alone: Tensor, number: int, axis: int) -> bool:
    """Whether that row is the single example, padded on either side."""
    if whole is None or not axis < alone.ndim == whole.ndim or alone.shape[axis] != 1:
        return False
    if number >= whole.shape[axis] or any(
        own > size for own, size in zip(alone.shape, whole.shape, strict=True)
    ):
        return False
    row, alone = whole.select(axis, number).cpu(), alone.select(axis, 0).cpu()
    ends = (
        row[tuple(slice(size) for size in alone.shape)],
        row[tuple(slice(-size, None) for size in alone.shape)],
    )
    return alone.numel() > 0 and any(
        bool(((end == alone) | (end.isnan() & alone.isnan())).all()) for end in ends
    )


def _bounds(values: Mapping[str, Tensor], position: int | None) -> tuple[int, int | None, int | None]:
    """Where the faulty example lies in its row, and in a packed row, how many stand before it."""
    by_name = {name.rpartition(".")[2]: one for name, one in values.items() if one.ndim == 1}
    mask, positions = by_name.get("attention_mask"), by_name.get("position_ids")
    padding = int((mask.cumsum(0) == 0).sum()) if mask is not None and not mask.is_floating_point() else 0
    zeros = [] if positions is None else (positions == 0).nonzero().flatten().tolist()
    starts = [at for at in zeros if at >= padding]
    if len(starts) < 2 or position is None:
        return padding, None, None
    part = max(0, sum(start <= position for start in starts) - 1)
    return starts[part], [*starts, None][part + 1], part


def _place_in_flattened(batch: Batch, part: int | None) -> tuple[int | None, int | None]:
    """A batch without padding is one row. Each of its examples may itself be a pack of several."""
    if part is None or not any(name.endswith("position_ids") for name in batch.tensors):
        return None, None
    dataset = batch.source.dataset
    # Reading any other dataset again might draw random numbers.
    has_packs = "seq_lengths" in (getattr(dataset, "column_names", None) or ())
    for place, index in enumerate(batch.indices or ()):
        parts = len(dataset[index]["seq_lengths"]) if has_packs else 1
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
