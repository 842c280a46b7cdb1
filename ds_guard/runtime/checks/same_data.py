"""`same-data`: data-parallel ranks train on the same batches."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import torch

from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.replicas import data_peers
from ds_guard.runtime.callbacks import ForwardCall, Step
from ds_guard.runtime.checks.base import Check, Looks
from ds_guard.runtime.checks.batches import FIRST_STEPS, BatchChecksums
from ds_guard.runtime.checks.checksums import digest
from ds_guard.runtime.reporting.recorder import Recorder
from ds_guard.runtime.reporting.wording import name_ranks
from ds_guard.runtime.status import StepStatus

_FEWEST_STEPS = 3
# A GPU's backward pass does not give the same bits twice.
_GRADIENT_TOLERANCE = 0.02


class _Seen(NamedTuple):
    """One rank's first steps."""

    peers: tuple[int, int]
    batches: int
    batches_vary: bool
    random_state: int | None
    """None if the model draws no random numbers."""


class SameData(Check):
    """Equal inputs are not enough, since ranks may have their own targets, or split a sequence in the model.

    The gradients must be equal too, unless each rank's own dropout explains why they are not.
    """

    topic = "same-data"

    def __init__(
        self, adapter: EngineAdapter, recorder: Recorder, looks: Looks, batches: BatchChecksums
    ) -> None:
        super().__init__(adapter, recorder, looks)
        self._batches = batches
        self._statuses: list[StepStatus] = []
        self._state_before: int | None = None
        self._random_state: int | None = None

    def before_forward(self, call: ForwardCall) -> None:
        if not self._looks.steps and torch.is_grad_enabled():
            self._state_before = self._generator_state()

    def after_forward(self, call: ForwardCall) -> None:
        before, self._state_before = self._state_before, None
        if before is not None and before != self._generator_state():
            self._random_state = before

    def examine(self, step: Step) -> None:
        if self._looks.steps > FIRST_STEPS:
            return
        self._statuses.append(step.status)
        if self._looks.steps < FIRST_STEPS:
            return
        seen = self._adapter.ranks.gather_objects(self._locally(self._first_steps, None))
        ranks = self._ranks_with_same_data({rank: one for rank, one in seen.items() if one})
        self._statuses = []
        if ranks:
            self._tell(
                step.number,
                f"data-parallel {name_ranks(ranks)} trained on the same batches for {FIRST_STEPS} steps",
                "the loader does not split the data by rank, so the other ranks add nothing to a batch",
                "give the loader a DistributedSampler, or shard or seed the dataset by data-parallel rank",
                ranks,
            )

    def _generator_state(self) -> int:
        device = self._adapter.device
        on_cpu = device.type == "cpu"
        state = torch.get_rng_state() if on_cpu else torch.get_device_module(device).get_rng_state(device)
        return digest(state.tolist())

    def _first_steps(self) -> _Seen | None:
        steps = [tuple(self._batches.of_step(number)) for number in range(1, FIRST_STEPS + 1)]
        if not all(steps):
            return None
        return _Seen(data_peers(self._adapter.engine), digest(steps), len(set(steps)) > 1, self._random_state)

    def _ranks_with_same_data(self, seen: dict[int, _Seen]) -> list[int]:
        groups: dict[tuple[int, int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, one in seen.items():
            groups[one.peers][one.batches].append(rank)
        if len(groups) < len(seen):
            self._note_checked()
        found: set[int] = set()
        for by_batches in groups.values():
            for first, *others in by_batches.values():
                for other in others:
                    states = {seen[first].random_state, seen[other].random_state}
                    has_own_dropout = len(by_batches) == 1 and len(states - {None}) == 2
                    if (has_own_dropout and seen[first].batches_vary) or self._computed_alike(first, other):
                        found |= {first, other}
        return sorted(found)

    def _computed_alike(self, first: int, other: int) -> bool:
        steps = [one for one in self._statuses if 0 < one.absmax[first] < math.inf]
        return len(steps) >= _FEWEST_STEPS and all(
            math.isclose(one.absmax[first], one.absmax[other], rel_tol=_GRADIENT_TOLERANCE)
            and math.isclose(one.loss_of(first) or 0, one.loss_of(other) or 0, rel_tol=1e-3)
            for one in steps
        )
