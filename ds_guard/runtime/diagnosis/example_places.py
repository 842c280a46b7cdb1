"""Says which of a batch's examples stands in a row: through padding, packs and pairs."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from ds_guard.events.incident import Example
from ds_guard.runtime.data.batches import Batch
from ds_guard.runtime.diagnosis.collators import Collation

_TOKENS_SHOWN = 6


def identify(
    example: Example, batch: Batch, number: int, values: Mapping[str, Tensor], show_tokens: bool
) -> None:
    """Completes an example that has its position in row `number`, of which the model saw the `values`."""
    source, position = batch.source, example.position
    start, end, part = _bounds(values, position)
    example.is_cause = not _is_masked(values, position)
    example.position = None if position is None else max(0, position - start)
    tokens = next(
        (one[start:end] for one in values.values() if one.ndim == 1 and one.dtype is torch.int64), None
    )
    if batch.first_place is not None:
        example.index, example.is_from_stream, example.part = batch.first_place + number, True, part
    elif batch.indices is not None:
        rows, count, place, collation = batch.rows, len(batch.indices), None, Collation.of(batch)
        if collation and collation.has_examples_in_columns:
            place = None if position is None else collation.place_of(position, axis=1)
            example.is_cause &= place is None or collation.is_certain(position or 0, place, axis=1)
            example.position, tokens = number, None
        elif rows == 1 < count:
            place, example.part = _place_in_flattened(batch, None if position is None else part or 0)
        elif rows == 2 * count and any("completion_mask" in name for name in batch.tensors):
            place, example.side = number % count, "chosen" if number < count else "rejected"
        elif collation:
            place, example.part = collation.place_of(number), part
            example.is_cause &= place is None or collation.is_certain(number, place)
            if place is not None and position is not None and collation.is_padding(number, place, position):
                example.is_cause = False
            if place is not None and example.holds_nan and collation.is_finite_alone(place):
                example.holds_nan = example.is_cause = False
        elif rows == count:
            place, example.part = number, part
        if place is not None:
            example.index = example.loader_index = batch.indices[place]
            example.dataset_size = source.size
    if source.original_index and example.index is not None:
        example.index = source.original_index(example.index, None if position is None else tokens)
    if show_tokens and source.tokenizer and tokens is not None and example.position is not None:
        example.text = _text_around(source.tokenizer, tokens.tolist(), example.position)


def _is_masked(values: Mapping[str, Tensor], position: int | None) -> bool:
    """A fault in the padding comes with the company that an example has, and not with the example."""
    mask = next((one for name, one in values.items() if name.endswith("attention_mask")), None)
    if (
        mask is None
        or position is None
        or mask.ndim != 1
        or mask.is_floating_point()
        or position >= len(mask)
    ):
        return False
    return bool(mask.any() and not mask[position])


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
    dataset = getattr(batch.source.loader, "dataset", None)
    # Reading any other dataset again might draw random numbers.
    has_packs = "seq_lengths" in (getattr(dataset, "column_names", None) or ())
    for place, index in enumerate(batch.indices or ()):
        parts = len(dataset[index]["seq_lengths"]) if dataset and has_packs else 1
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
