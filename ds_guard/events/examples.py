"""Describes an example in words, for the log, the report and the quarantine's file."""

from __future__ import annotations

from ds_guard.escaping import printable
from ds_guard.events.incident import Example


def describe_example(example: Example) -> str:
    if example.index is not None:
        owner = "the" if example.dataset_rank is None else f"rank {example.dataset_rank}'s"
        text = f"{example.index} of {owner} {'stream' if example.is_from_stream else 'training set'}"
        if example.loader_index not in (None, example.index):
            text += f" (in item {example.loader_index} as the trainer prepared it)"
        elif example.part is not None:
            text += f", part {example.part} of the pack"
    elif example.loader_index is not None:
        text = f"item {example.loader_index} as the trainer prepared the training set"
        text += "" if example.part is None else f", part {example.part} of the pack"
    else:
        text = f"row {example.row} on rank {example.rank}"
    text += f", the {example.side} side" if example.side else ""
    text += "" if example.position is None else f", from token {example.position}"
    text += f': "{printable(example.text)}"' if example.text else ""
    return text + ("; it is left out from now on" if example.is_quarantined else "")
