"""The few collectives that the guard uses. Each works without a process group too."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
logger = logging.getLogger("ds_guard")
_failed: set[str] = set()


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    return dist.get_rank() if _is_distributed() else 0


def group_size(group: Any = None) -> int:
    return dist.get_world_size(group) if _is_distributed() else 1


def group_members(group: Any = None) -> list[int]:
    return list(range(group_size())) if group is None else dist.get_process_group_ranks(group)


def group_device(group: Any = None) -> torch.device:
    """The device on which the group's backend takes tensors."""
    backend = str(dist.get_backend(group)) if _is_distributed() else "gloo"
    for kind, backends in (("cuda", ("nccl",)), ("xpu", ("xccl",)), ("npu", ("hccl",)), ("hpu", ("hccl",))):
        if any(name in backend for name in backends) and hasattr(torch, kind):
            return torch.device(kind, getattr(torch, kind).current_device())
    return torch.device("cpu")


def gather_rows(row: Tensor, group: Any = None) -> Tensor:
    """Every rank's `row`, stacked by rank. One collective, and no host sync."""
    size = group_size(group)
    if size == 1:
        return row.unsqueeze(0)
    table = row.new_empty(size * row.numel())
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(table, row.reshape(-1), group=group)
    return table.view(size, *row.shape)


def gather_numbers(numbers: Sequence[float], group: Any = None) -> list[list[float]]:
    row = torch.tensor(numbers, dtype=torch.float32, device=group_device(group))
    return gather_rows(row, group).tolist()


def ranks_where(condition: bool) -> list[int]:
    return [rank for rank, (flag,) in enumerate(gather_numbers([condition])) if flag]


def share_from(sources: Sequence[int], own: T) -> list[T]:
    """What each of a few ranks holds, on all ranks. The cost does not grow with the world size."""
    if group_size() == 1:
        return [own for _ in sources]
    shared = []
    for source in sources:
        box = [own]
        dist.broadcast_object_list(box, src=source, device=group_device())
        shared.append(box[0])
    return shared


@contextmanager
def never_failing(activity: str) -> Iterator[None]:
    """A rank that raised alone would hang its peers, so side work only logs its failure, once."""
    try:
        yield
    except Exception as error:
        if activity not in _failed:
            _failed.add(activity)
            logger.warning("ds_guard: %s failed (%r); the run goes on", activity, error)
        logger.debug("ds_guard: %s failed", activity, exc_info=True)
