"""What torch knows of this rank's collectives. Reading it needs no other rank and waits for no device."""

from __future__ import annotations

import contextlib
import json
import math
from collections import defaultdict
from typing import Any

import torch
from torch.distributed.distributed_c10d import _world

from ds_guard.liveness.heartbeats import Collective, Group

# NCCL has a recorder of its own, which only its builds can dump. Gloo writes to the general one.
_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")
_KEPT_ON_EACH_SIDE = 8


def read_groups(with_flight_recorder: bool) -> dict[str, Group]:
    """The groups that this rank shares with others. The recorder takes some milliseconds to read."""
    entries = _recorded_entries() if with_flight_recorder else {}
    groups: dict[str, Group] = {}
    for process_group, name in list(_world.pg_names.items()):
        if process_group.size() > 1:
            group = groups[name] = Group(size=process_group.size())
            with contextlib.suppress(RuntimeError):  # some backends do not count
                group.issued = process_group._get_sequence_number_for_group()  # type: ignore[attr-defined]
            _add_entries(group, entries.get(name, []))
    return groups


def _recorded_entries() -> dict[str, list[dict[str, Any]]]:
    entries = defaultdict(list)
    for name in _DUMPS:
        if dump := getattr(torch._C._distributed_c10d, name, None):
            for entry in json.loads(dump()).get("entries", ()):
                entries[entry["process_group"][0]].append(entry)
    return entries


def _add_entries(group: Group, entries: list[dict[str, Any]]) -> None:
    """The parts of a coalesced call are never marked as finished, so only the last such mark counts."""
    # Gloo only retires its entries, and NCCL in blocking mode only completes them.
    ends = [place for place, one in enumerate(entries, 1) if one["retired"] or one["state"] == "completed"]
    finished = max(ends, default=0)
    near = entries[max(0, finished - _KEPT_ON_EACH_SIDE) : finished + _KEPT_ON_EACH_SIDE]
    first_parts = {one["collective_seq_id"]: one for one in reversed(near) if not one["is_p2p"]}
    group.recent = [_collective(one) for one in reversed(first_parts.values())]
    group.pending = _collective(entries[finished]) if finished < len(entries) else None


def _collective(entry: dict[str, Any]) -> Collective:
    return Collective(
        number=entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
        name=entry["profiling_name"].split(":", 1)[-1].lstrip("_"),
        values=sum(map(math.prod, entry["input_sizes"])),
        is_p2p=entry["is_p2p"],
        called_at=entry["time_created_ns"],
    )
