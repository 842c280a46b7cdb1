"""Says who waits for whom, from the heartbeats of ranks that stand still."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from ds_guard.liveness.heartbeats import Collective, Group, Heartbeat, ModuleCalls, Silence
from ds_guard.liveness.stacks import collective_in, ends_in_own_code, place_of, shows_engine, shows_slow_work

Beats = Mapping[int, Heartbeat]
Sides = Mapping[str, list[int]]
T = TypeVar("T")

_MAX_LISTED_RANGES = 8
_MAX_LISTED_SIDES = 3
# In the others, such as all_to_all, each rank may bring a different number of values.
_SAME_SIZE_ON_ALL = re.compile(r"all_?reduce|broadcast|_base$")


@dataclass
class Diagnosis:
    """Why a run stands still."""

    kind: Literal["stuck", "late", "unclear"]
    """Stuck ranks never go on by themselves. A late rank keeps others waiting, and may yet arrive."""
    cause: str
    """One line that names the ranks."""
    rank: int | None
    """None when no rank stands out."""
    shown_ranks: list[int]
    """The ranks whose stacks tell most, the most telling first."""
    details: list[str] = field(default_factory=list)
    stacks: dict[int, str] = field(default_factory=dict)
    """Those of the shown ranks, where they are known."""
    has_waits: bool = False
    has_slow_work: bool = False
    """Whether some rank is at work that takes long in a healthy run too."""


@dataclass(frozen=True)
class _Wait:
    collective: str
    group: str | None = None


def diagnose(beats: Beats, silent: Collection[int] = (), known: Iterable[Silence] = ()) -> Diagnosis:
    """`beats` must not be empty. Those of `silent` ranks are old."""
    # A rank that fell silent after it had said where it stands is judged by what it said.
    gone = {rank for rank in silent if not beats[rank].is_overdue}
    heard = {rank: beat for rank, beat in sorted(beats.items()) if rank not in gone}
    reported = [one for beat in heard.values() for one in beat.silent_neighbours]
    silences = {one.rank: one for one in (*reported, *known) if one.rank in gone}
    waits = _waits(heard)
    waits |= dict.fromkeys(_held_up_with_the_gil(heard, silences, waits), _Wait("a call that holds the GIL"))
    diagnosis = (
        _not_answering(beats, gone - waits.keys(), silences, waits)
        or _parted_at_module(heard, waits)
        or _with_lone_save(_different_collectives(heard, waits), heard)
        or _not_arrived(heard, waits)
        or _out_of_sight(beats, waits)
        or _with_lone_save(_all_waiting(heard, waits), heard)
        or _furthest_behind(heard or beats)
    )
    stacks = {rank: beat.stack for rank, beat in heard.items()}
    stacks |= {rank: one.stack for rank, one in silences.items()}
    diagnosis.stacks = {rank: stack for rank in diagnosis.shown_ranks if (stack := stacks.get(rank))}
    diagnosis.has_waits = bool(waits)
    diagnosis.has_slow_work = any(shows_slow_work(one.stack) for one in silences.values()) or any(
        beat.has_slow_work or beat.phase in ("evaluation", "saving", "finishing")
        for beat in beats.values()
        if not beat.is_closed
    )
    return diagnosis


def name_ranks(ranks: Iterable[int]) -> str:
    """As "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs = [list(run) for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    parts = [f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs]
    rest = sum(map(len, runs[_MAX_LISTED_RANGES:]))
    listed = ", ".join(parts[:_MAX_LISTED_RANGES]) + (f" and {rest} more" if rest else "")
    return f"rank{'s' * (len(ordered) > 1)} {listed}"


def _waits(beats: Beats) -> dict[int, _Wait]:
    """Under NCCL a waiting rank has left its collective, queued others, and stands at a later `.item()`."""
    lowest = {name: min(group.issued for group in view.values()) for name, view in _views(beats).items()}
    waits: dict[int, _Wait] = {}
    for rank, beat in beats.items():
        is_recorded = any(group.recent or group.pending for group in beat.groups.values())
        called = collective_in(beat.stack)
        pending = {name: group.pending for name, group in beat.groups.items() if group.pending}
        ahead = [name for name, group in beat.groups.items() if group.issued > lowest[name]]
        if pending:
            name, oldest = min(pending.items(), key=lambda pair: pair[1].called_at)
            waits[rank] = _Wait(_describe(oldest), name)
        elif ahead and not is_recorded:
            waits[rank] = _Wait(called or f"collective #{lowest[ahead[0]] + 1}", ahead[0])
        elif called:  # gloo records no sends and receives, and NCCL blocks while it connects
            waits[rank] = _Wait(called)
    return waits


def _held_up_with_the_gil(
    beats: Beats, silences: Mapping[int, Silence], waits: Mapping[int, _Wait]
) -> list[int]:
    """A GPU that waits for another rank soon blocks each launch, and extensions launch with the GIL held.

    So a rank that holds it within the engine is not the cause while another has not even got there.
    """
    if all(rank in waits or not beat.stack or shows_engine(beat.stack) for rank, beat in beats.items()):
        return []
    return [rank for rank, one in silences.items() if not one.is_stopped and shows_engine(one.stack)]


def _views(beats: Beats) -> dict[str, dict[int, Group]]:
    views: dict[str, dict[int, Group]] = defaultdict(dict)
    for rank, beat in beats.items():
        for name, group in beat.groups.items():
            views[name][rank] = group
    return views


def _not_answering(
    beats: Beats, gone: set[int], silences: Mapping[int, Silence], waits: Mapping[int, _Wait]
) -> Diagnosis | None:
    def blaming(ranks: Collection[int], kind: Literal["stuck", "late", "unclear"], cause: str) -> Diagnosis:
        rank = None if len(ranks) == len(beats) > 1 else min(ranks)
        return Diagnosis(kind, cause + _while_waiting(waits), rank, [min(ranks), *list(waits)[:1]])

    silences = {rank: one for rank, one in silences.items() if rank in gone}
    if stopped := [rank for rank, one in silences.items() if one.is_stopped]:
        return blaming(
            stopped, "stuck", f"{_subject(stopped, 'is', 'are')} stopped by a signal or a debugger"
        )
    if silences:
        place = place_of(silences[min(silences)].stack)
        return blaming(silences, "late", f"{_subject(silences, 'holds', 'hold')} the GIL{place}")
    if frozen := [rank for rank in gone if not beats[rank].is_closed]:
        cause = f"{_subject(frozen, 'does', 'do')} not answer (stopped, dead or holding the GIL)"
        return blaming(frozen, "unclear", cause)
    if gone and (waits or len(gone) == len(beats)):
        return blaming(gone, "late", f"{_subject(gone, 'has', 'have')} left training")
    return None


def _parted_at_module(beats: Beats, waits: Mapping[int, _Wait]) -> Diagnosis | None:
    """Equal experts have equal collectives, so ranks can hang long after the module at which they parted."""
    calls = {rank: beat.modules for rank, beat in beats.items() if beat.modules}
    sides, expected = _first_departure(calls)
    if len(sides) < 2:
        sides, expected = _first_difference(calls), None
    if len(sides) < 2:
        return None
    usual = expected if expected in sides else None
    diagnosis = _disagreement(
        "the ranks parted at module {}", "called", sides, waits.keys() >= calls.keys(), usual
    )
    diagnosis.details = [
        *filter(None, [_while_waiting(waits).removeprefix("; ")]),
        "under ZeRO-3 all ranks must call the same modules; "
        "mark the block that chooses among them with deepspeed.utils.set_z3_leaf_modules",
    ]
    return diagnosis


def _first_departure(calls: Mapping[int, ModuleCalls]) -> tuple[Sides, str | None]:
    """What each rank called where the first of them left the recorded order, and what that order has."""
    departures = [one.departure for one in calls.values() if one.departure]
    if not departures:
        return {}, None
    first = min(departures, key=lambda one: (one.pass_id, one.place))
    spot, called = (first.pass_id, first.place), {}
    for rank, one in calls.items():
        if own := one.departure:
            called[rank] = own.called if (own.pass_id, own.place) == spot else first.expected
        elif one.follows_recorded_order and (one.pass_id, one.first + len(one.names)) > spot:
            called[rank] = first.expected
    return _sides(called), first.expected


def _first_difference(calls: Mapping[int, ModuleCalls]) -> Sides:
    for ranks in _sides({rank: one.pass_id for rank, one in calls.items()}).values():
        start = max(calls[rank].first for rank in ranks)
        rows = [calls[rank].names[start - calls[rank].first :] for rank in ranks]
        for place, column in enumerate(itertools.zip_longest(*rows)):
            sides = _sides({rank: name for rank, name in zip(ranks, column, strict=True) if name})
            if len(sides) > 1:
                # If they differ at once, they may have parted earlier than these lists go back.
                return {} if start and not place else sides
    return {}


def _different_collectives(beats: Beats, waits: Mapping[int, _Wait]) -> Diagnosis | None:
    for view in _views(beats).values():
        pending = {one.pending.number for one in view.values() if one.pending and not one.pending.is_p2p}
        for number in sorted(pending):
            called = {
                rank: _signature(one)
                for rank, group in view.items()
                for one in group.recent
                if one.number == number
            }
            if len(sides := _sides(called)) > 1:
                headline = f"the ranks differ in collective #{number}"
                return _disagreement(headline, "called", sides, waits.keys() >= called.keys())
    return None


def _not_arrived(beats: Beats, waits: Mapping[int, _Wait]) -> Diagnosis | None:
    """A rank that is awaited but itself waits for another is not the cause."""
    free = [rank for rank in beats if rank not in waits]
    if not (free and waits):
        return None
    groups = {wait.group for wait in waits.values()}
    late = [rank for rank in free if not groups.isdisjoint(beats[rank].groups)] or free
    first = min(late, key=lambda rank: _headway(beats[rank]))
    direct = {rank: wait for rank, wait in waits.items() if wait.group in beats[first].groups} or waits
    cause = (
        f"{_subject(late, 'has', 'have')} not arrived{place_of(beats[first].stack)}{_while_waiting(direct)}"
    )
    return Diagnosis("late", cause, first, [first, min(direct)])


def _out_of_sight(beats: Beats, waits: Mapping[int, _Wait]) -> Diagnosis | None:
    unseen = set(range(max(beat.world_size for beat in beats.values()))).difference(beats)
    if not (unseen and waits):
        return None
    cause = f"{_subject(unseen, 'writes', 'write')} no heartbeat here{_while_waiting(waits)}"
    return Diagnosis("unclear", cause, None, [min(waits)], ["give all nodes the same, shared run directory"])


def _all_waiting(beats: Beats, waits: Mapping[int, _Wait]) -> Diagnosis | None:
    for name, view in _views(beats).items():
        first = view[min(view)]
        if not first.pending or first.pending.is_p2p or len(view) < first.size:
            continue
        if all(waits.get(rank) == _Wait(_describe(first.pending), name) for rank in view):
            cause = f"{name_ranks(view)} have all called {_describe(first.pending)}, and it does not finish"
            return Diagnosis("unclear", cause, None, [min(view)], ["check the network and the devices"])
    if len(set(waits.values())) < 2:
        return None
    places = {
        rank: wait.collective + (f" of group {wait.group}" if wait.group else "")
        for rank, wait in waits.items()
    }
    diagnosis = _disagreement("the ranks wait for each other", "in", _sides(places), all_wait=True)
    # A send and its receive look like this too, while the data is on its way.
    pending = [group.pending for beat in beats.values() for group in beat.groups.values() if group.pending]
    if any(one.is_p2p for one in pending) or not all(wait.group for wait in waits.values()):
        diagnosis.kind = "unclear"
    return diagnosis


def _furthest_behind(beats: Beats) -> Diagnosis:
    first = min(beats, key=lambda rank: _headway(beats[rank]))
    level = [rank for rank in beats if _headway(beats[rank]) == _headway(beats[first])]
    place = place_of(beats[first].stack)
    if len(level) == len(beats) > 1:
        is_shared = all(place_of(beat.stack) == place for beat in beats.values())
        cause = f"all ranks stand still{place if is_shared else ''}, and none is known to wait for another"
        return Diagnosis("unclear", cause, None, [first])
    return Diagnosis("unclear", f"{_subject(level, 'stands', 'stand')} still{place}", first, [first])


def _with_lone_save(diagnosis: Diagnosis | None, beats: Beats) -> Diagnosis | None:
    savers = [rank for rank, beat in beats.items() if beat.phase == "saving"]
    if diagnosis and diagnosis.kind == "stuck" and 0 < len(savers) < len(beats):
        diagnosis.cause = f"only {_subject(savers, 'is', 'are')} saving; {diagnosis.cause}"
        diagnosis.details.insert(0, "every rank must call the save, even if only one of them writes")
        diagnosis.rank = savers[0]
        diagnosis.shown_ranks = [savers[0], min(beats.keys() - savers)]
    return diagnosis


def _disagreement(
    headline: str, verb: str, sides: Sides, all_wait: bool, usual: str | None = None
) -> Diagnosis:
    """Blames the smallest side, if it is outnumbered or not the `usual` one, which fills the headline."""
    by_size = sorted(sides, key=lambda name: (len(sides[name]), -min(sides[name])))
    stands_out = usual is not None or len(sides[by_size[0]]) < len(sides[by_size[-1]])
    usual = usual or by_size[-1]
    odd = [name for name in by_size if name != usual][: _MAX_LISTED_SIDES - 1]
    listed = ", ".join(f"{name_ranks(sides[name])} {verb} {name}" for name in (*odd, usual))
    return Diagnosis(
        "stuck" if all_wait else "late",
        f"{headline.format(usual)}: {listed}",
        sides[odd[0]][0] if stands_out else None,
        [sides[odd[0]][0], sides[usual][0]],
        ["look for a branch that only some ranks take, or for ranks with fewer batches than the others"],
    )


def _sides(values: Mapping[int, T]) -> dict[T, list[int]]:
    sides: dict[T, list[int]] = defaultdict(list)
    for rank, value in values.items():
        sides[value].append(rank)
    return sides


def _headway(beat: Heartbeat) -> tuple[int, ...]:
    """Lowest for the rank that is most likely to hold up the others."""
    return beat.step, beat.marks_in_step, not ends_in_own_code(beat.stack)


def _while_waiting(waits: Mapping[int, _Wait]) -> str:
    sides = _sides({rank: wait.collective for rank, wait in waits.items()})
    largest = sorted(sides, key=lambda name: -len(sides[name]))[:_MAX_LISTED_SIDES]
    return "".join(f"; {_subject(sides[name], 'waits', 'wait')} in {name}" for name in largest)


def _subject(ranks: Collection[int], singular: str, plural: str) -> str:
    return f"{name_ranks(ranks)} {singular if len(ranks) == 1 else plural}"


def _describe(collective: Collective) -> str:
    return collective.name if collective.is_p2p else f"{collective.name} #{collective.number}"


def _signature(collective: Collective) -> str:
    has_size = _SAME_SIZE_ON_ALL.search(collective.name) and "barrier" not in collective.name
    return collective.name + (f" of size {collective.values:,}" if has_size else "")
