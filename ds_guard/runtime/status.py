"""The one collective and the one host sync of a step, after which every rank knows the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_guard.runtime.collectives import gather_rows

_FLOAT32_MAX = torch.finfo(torch.float32).max


class Reading(NamedTuple):
    """One rank's step. Values may still be on the device."""

    absmax: float | Tensor
    """Of the local gradients, with the loss scale; non-finite after a fault."""
    reduced_norm: float | Tensor
    """Of this rank's part of the reduced gradient, with the loss scale."""
    loss: float | Tensor
    has_loss: float
    scale: float | Tensor
    bad_features: float | Tensor
    """Non-finite values in the sanitized inputs."""
    unmasked_features: float | Tensor
    """Those among them that reached the model."""
    masked_tokens: float | Tensor
    supervised_tokens: float | Tensor
    """Before masking."""
    activation_absmax: float | Tensor
    inherited: float | Tensor
    """Non-zero on a pipeline stage that was handed its fault by another."""


class Survey:
    """Every rank's reading, on the host."""

    def __init__(self, columns: Sequence[Sequence[float]]) -> None:
        column = dict(zip(Reading._fields, columns, strict=True))
        self.absmax = column["absmax"]
        self.reduced_norms = column["reduced_norm"]
        self.activation_absmax = column["activation_absmax"]
        self.scale = max(column["scale"])
        self.lowest_scale = min(column["scale"])
        self.gradient_ranks = _non_finite(self.absmax)
        self.suspect_ranks = _non_finite(self.reduced_norms)
        self.loss_ranks = _non_finite(column["loss"])
        self.input_ranks = _non_zero(column["bad_features"])
        self.unmasked_ranks = _non_zero(column["unmasked_features"])
        self.inheriting_ranks = _non_zero(column["inherited"])
        self.masked_tokens = sum(column["masked_tokens"])
        self.supervised_tokens = sum(column["supervised_tokens"])
        self.rank_losses = column["loss"]
        self._losses = [loss for loss, has in zip(column["loss"], column["has_loss"], strict=True) if has]

    def mean_loss(self, finite_only: bool = True) -> float | None:
        """None when the guard saw no loss. Non-finite only if every rank's is, unless asked otherwise."""
        finite = list(filter(math.isfinite, self._losses)) if finite_only and self.loss_ranks else None
        losses = finite or self._losses
        return sum(losses) / len(losses) if losses else None

    @property
    def no_finite_loss(self) -> bool:
        return bool(self.loss_ranks) and len(self.loss_ranks) == len(self._losses)


def _non_finite(values: Sequence[float]) -> list[int]:
    return [] if math.isfinite(sum(values)) else [r for r, v in enumerate(values) if not math.isfinite(v)]


def _non_zero(values: Sequence[float]) -> list[int]:
    return [rank for rank, value in enumerate(values) if value] if any(values) else []


def take_survey(
    reading: Reading, extras: Sequence[Tensor | None], device: torch.device
) -> tuple[Survey, list[Tensor | None]]:
    """Gather all readings. `extras` are this rank's own vectors, which ride along to the host."""
    table = gather_rows(_row(reading, device)).t()
    riders = [extra for extra in extras if extra is not None]
    if not riders:
        return Survey(table.cpu().tolist()), [None] * len(extras)
    pieces = [table.flatten(), *(rider.to(device, torch.float32, non_blocking=True) for rider in riders)]
    columns, *fetched = torch.cat(pieces).cpu().split([len(piece) for piece in pieces])
    return Survey(columns.view(table.shape).tolist()), [None if e is None else fetched.pop(0) for e in extras]


def _row(reading: Reading, device: torch.device) -> Tensor:
    on_host = [0.0 if isinstance(value, Tensor) else _narrowed(value) for value in reading]
    row = torch.tensor(on_host, dtype=torch.float32).to(device, non_blocking=True)
    for place, value in enumerate(reading):
        if isinstance(value, Tensor):
            row[place].copy_(value.reshape(()), non_blocking=True)
    return row


def _narrowed(value: float) -> float:
    """A finite float64 value must stay finite in float32."""
    return _FLOAT32_MAX if _FLOAT32_MAX < value < math.inf else value
