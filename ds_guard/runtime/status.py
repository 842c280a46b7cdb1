"""The one collective and the one host sync of a step, after which every rank knows the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ds_guard.runtime.collectives import RankGroup


@dataclass
class Reading:
    """One rank's step. Values may still be on the device."""

    absmax: float | Tensor = -1.0
    """Of the local gradients, with the loss scale; non-finite after a fault, and -1 if none was seen."""
    reduced_norm: float | Tensor = -1.0
    """Of this rank's part of the reduced gradient, with the loss scale; -1 if it cannot be read."""
    knows_overflow_scan: float = 0.0
    loss: float | Tensor = 0.0
    has_loss: float = 0.0
    scale: float | Tensor = 1.0
    masked_features: float | Tensor = 0.0
    """Non-finite values that were taken out of the inputs."""
    unmasked_features: float | Tensor = 0.0
    """Those that reached the model."""
    masked_tokens: float | Tensor = 0.0
    supervised_tokens: float | Tensor = 0.0
    """Before masking."""
    activation_absmax: float | Tensor = 0.0
    inherited: float | Tensor = 0.0
    """Non-zero on a pipeline stage that was handed its fault by another."""
    spoilt_buffers: float | Tensor = 0.0
    """How many persistent ones were finite as the step began, and are not now."""
    has_zero_rate: float = 0.0
    """Whether every parameter group's learning rate is 0."""
    has_labels: float = 0.0


_COLUMNS = [field.name for field in fields(Reading)]


class HostCopy:
    """A vector that is on the host once the step's status has been gathered."""

    def __init__(self, vector: Tensor) -> None:
        self.vector = vector


class StepStatus:
    """Every rank's reading, on the host. Ranks are named by their global number."""

    def __init__(self, ranks: Sequence[int], columns: Sequence[Sequence[float]]) -> None:
        self._ranks = ranks
        self._column = column = dict(zip(_COLUMNS, columns, strict=True))
        self.absmax = dict(zip(ranks, column["absmax"], strict=True))
        self.activation_absmax = dict(zip(ranks, column["activation_absmax"], strict=True))
        self.reduced_norms = column["reduced_norm"]
        self.reads_reduced = -1.0 not in self.reduced_norms
        self.scale = max(column["scale"])
        self.lowest_scale = min(column["scale"])
        self.masked_tokens = sum(column["masked_tokens"])
        self.supervised_tokens = sum(column["supervised_tokens"])
        self.masking_ranks = self._non_zero("masked_features")
        self.unmasked_ranks = self._non_zero("unmasked_features")
        self.inheriting_ranks = self._non_zero("inherited")
        self.buffer_ranks = self._non_zero("spoilt_buffers")
        self.loss_ranks = self._non_finite("loss")
        self._losses = {
            rank: loss
            for rank, loss, has_loss in zip(ranks, column["loss"], column["has_loss"], strict=True)
            if has_loss
        }
        self.gradient_ranks = self._non_finite("absmax")
        """Those with a non-finite local gradient that reaches the update, once `settle` has said so."""
        self.reduced_ranks: list[int] = []
        """Those whose part of the reduced gradient is non-finite."""
        self._may_be_fixed = False
        self._has_finite_norms = self.reads_reduced and math.isfinite(sum(self.reduced_norms))

    @property
    def needs_exact_check(self) -> bool:
        """A local fault may have been fixed since, and a norm also overflows on huge finite values."""
        return self.reads_reduced and bool(
            self.gradient_ranks or self.loss_ranks or not self._has_finite_norms
        )

    def settle(self, reduced_ranks: list[int], gradient_ranks: list[int], hooked_ranks: list[int]) -> None:
        """Take in the exact check. A rank whose fault does not reach the update is cleared of it.

        A user's hook runs before the guard sees a gradient, so it may have fixed what a bad loss led to.
        Such a loss is reported, and does not count.
        """
        gradient_ranks = gradient_ranks if reduced_ranks else []
        self._may_be_fixed = not reduced_ranks and bool(hooked_ranks)
        for rank in set(self.gradient_ranks).difference(gradient_ranks).intersection(self.loss_ranks):
            self.loss_ranks.remove(rank)
            del self._losses[rank]
        self.reduced_ranks, self.gradient_ranks = reduced_ranks, gradient_ranks

    @property
    def bad_gradients(self) -> bool:
        return bool(self.gradient_ranks or self.reduced_ranks)

    @property
    def harmful_input_ranks(self) -> list[int]:
        """Those whose non-finite inputs went on into the gradient. A model may deal with them itself."""
        faulty = self.gradient_ranks or (self.unmasked_ranks if self.reduced_ranks else [])
        return [rank for rank in self.unmasked_ranks if rank in faulty]

    @property
    def overflow_scan_would_pass(self) -> bool:
        """Whether every rank knows that DeepSpeed's scan would find nothing."""
        return self._has_finite_norms and not self.bad_gradients and all(self._column["knows_overflow_scan"])

    @property
    def saw_local_gradients(self) -> bool:
        """A compiled backward pass can hide them."""
        return any(value != -1.0 for value in self.absmax.values())

    @property
    def largest_finite_absmax(self) -> float:
        return max([0.0, *filter(math.isfinite, self.absmax.values())])

    @property
    def every_rate_is_zero(self) -> bool:
        return all(self._column["has_zero_rate"])

    @property
    def label_ranks(self) -> list[int]:
        """Those whose batches had labels or a loss mask."""
        return self._non_zero("has_labels")

    def loss_of(self, rank: int) -> float | None:
        return self._losses.get(rank)

    def mean_loss(self, finite_only: bool = True) -> float | None:
        """None when the guard saw no loss. Non-finite only if every rank's is, unless asked otherwise."""
        losses = list(self._losses.values())
        if finite_only and self.loss_ranks:
            losses = list(filter(math.isfinite, losses)) or losses
        return sum(losses) / len(losses) if losses else None

    @property
    def no_finite_loss(self) -> bool:
        return bool(self.loss_ranks) and len(self.loss_ranks) == len(self._losses) and not self._may_be_fixed

    def _non_finite(self, name: str) -> list[int]:
        values = self._column[name]
        if math.isfinite(sum(values)):
            return []
        return sorted(
            rank for rank, value in zip(self._ranks, values, strict=True) if not math.isfinite(value)
        )

    def _non_zero(self, name: str) -> list[int]:
        values = self._column[name]
        if not any(values):
            return []
        return sorted(rank for rank, value in zip(self._ranks, values, strict=True) if value)


def gather_status(
    reading: Reading,
    host_copies: Sequence[HostCopy],
    ranks: RankGroup,
    device: torch.device,
    reads_are_free: bool,
) -> StepStatus:
    """Gather each rank's reading, and bring this rank's own vectors along. All ranks must call it."""
    if reads_are_free:
        row = [float(getattr(reading, name)) for name in _COLUMNS]
        rows = ranks.gather(torch.tensor(row, dtype=torch.float64)).tolist() if ranks.size > 1 else [row]
        return StepStatus(ranks.members, list(zip(*rows, strict=True)))
    table = ranks.gather(_row(reading, device)).t()
    pieces = [table.flatten(), *(copy.vector for copy in host_copies)]
    joined = torch.cat([piece.to(device, torch.float32, non_blocking=True) for piece in pieces])
    columns, *vectors = joined.cpu().split([len(piece) for piece in pieces])
    for copy, vector in zip(host_copies, vectors, strict=True):
        copy.vector = vector
    return StepStatus(ranks.members, columns.view(table.shape).tolist())


def _row(reading: Reading, device: torch.device) -> Tensor:
    values = [getattr(reading, name) for name in _COLUMNS]
    on_host = [0.0 if isinstance(value, Tensor) else value for value in values]
    row = torch.tensor(on_host, dtype=torch.float32).to(device, non_blocking=True)
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            row[place].copy_(value.reshape(()), non_blocking=True)
    return row
