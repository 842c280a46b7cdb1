"""The few collectives that the guard uses. Each works without a process group too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
_HOST_BACKENDS = ("gloo", "mpi", "fake")


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    return dist.get_rank() if _is_distributed() else 0


def group_size(group: Any = None) -> int:
    return dist.get_world_size(group) if _is_distributed() else 1


def group_members(group: Any = None) -> list[int]:
    return list(range(group_size())) if group is None else dist.get_process_group_ranks(group)


def group_device(group: Any = None) -> torch.device:
    """The device on which the group takes tensors. Its backend's name may be "undefined"."""
    kind = device_kind(dist.get_backend_config(group)) if _is_distributed() else "cpu"
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, getattr(torch, kind).current_device())


def device_kind(backend_config: str) -> str:
    """The accelerator that has a backend of its own in a string such as "cpu:gloo,cuda:nccl", or "cpu"."""
    backends = dict(pair.partition(":")[::2] for pair in backend_config.split(","))
    for kind, backend in backends.items():
        is_usable = hasattr(torch, kind) and getattr(torch, kind).is_available()
        if kind != "cpu" and is_usable and (backend not in _HOST_BACKENDS or "cpu" not in backends):
            return kind
    return "cpu"


def gather_rows(row: Tensor, group: Any = None, size: int | None = None) -> Tensor:
    """Every rank's `row`, stacked by rank. One collective, and no host sync."""
    size = size or group_size(group)
    if size == 1:
        return row.unsqueeze(0)
    table = row.new_empty(size * row.numel())
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(table, row.reshape(-1), group=group)
    return table.view(size, *row.shape)


class RankGroup:
    """The ranks that decide together. All must call each method, and ranks are named by their global number.

    They are those of one process group, or a grid: `rows` is the group that joins this rank's row to the
    others, as data parallelism joins model-parallel groups. A grid takes two collectives for each one, but
    needs no new process group, which ranks outside it would have to help create.
    """

    def __init__(self, group: Any = None, rows: Any = None) -> None:
        self._group, self._rows = group, rows
        self.members = group_members(group)
        """In the order of gathered rows."""
        self._width = len(self.members)
        self.size = self._width * (1 if rows is None else group_size(rows))
        self.device = group_device(group)
        if rows is not None:
            self.members = self.gather(torch.tensor(own_rank())).tolist()
        self.leader = min(self.members)
        """The rank that speaks for all."""

    def gather(self, row: Tensor) -> Tensor:
        """Every member's `row`, stacked. No host sync."""
        if self.size == 1:
            return row.unsqueeze(0)
        table = gather_rows(row.to(self.device), self._group, self._width)
        return table if self._rows is None else gather_rows(table, self._rows).flatten(0, 1)

    def gather_numbers(self, numbers: Sequence[int]) -> dict[int, list[int]]:
        table = self.gather(torch.tensor(numbers, dtype=torch.int64)).tolist()
        return dict(sorted(zip(self.members, table, strict=True)))

    def ranks_where(self, condition: bool) -> list[int]:
        return [rank for rank, (flag,) in self.gather_numbers([condition]).items() if flag]

    def gather_objects(self, own: T) -> dict[int, T]:
        """The cost grows with the number of ranks, so this is for start-up and saves."""
        gathered = {own_rank(): own}
        for group in [self._group] if self._rows is None else [self._group, self._rows]:
            if group_size(group) > 1:
                parts: list[Any] = [None] * group_size(group)
                dist.all_gather_object(parts, gathered, group=group)
                gathered = {rank: value for part in parts for rank, value in part.items()}
        return dict(sorted(gathered.items()))

    def share_from(self, sources: Sequence[int], own: T) -> list[T]:
        """What each of a few ranks holds, on all ranks. The cost does not grow with their number."""
        return [self._broadcast(source, own) for source in sources]

    def _broadcast(self, source: int, own: T) -> T:
        box, width = [own], self._width
        row, (own_row, own_column) = (
            self.members.index(source) // width,
            divmod(self.members.index(own_rank()), width),
        )
        if row == own_row and width > 1:
            dist.broadcast_object_list(box, source, self._group, self.device)
        if self.size > width:
            dist.broadcast_object_list(box, self.members[row * width + own_column], self._rows, self.device)
        return box[0]
