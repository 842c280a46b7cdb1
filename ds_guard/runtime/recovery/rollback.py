"""Keeps two snapshots of this rank's training state in host memory, and goes back to one."""

from __future__ import annotations

import socket
from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from ds_guard.config.guard_config import GuardConfig
from ds_guard.errors import ConfigError
from ds_guard.memory.sizes import gib
from ds_guard.runtime.adapters.engine import EngineAdapter
from ds_guard.runtime.adapters.modules import is_persistent
from ds_guard.runtime.adapters.training_state import SmallState, TrainingState, why_state_cannot_be_restored
from ds_guard.runtime.callbacks import Callback, Step
from ds_guard.runtime.policy import Policy
from ds_guard.runtime.recovery.host_copies import HostCopies, free_host_bytes
from ds_guard.runtime.tensors.stats import SMALL_TENSOR_BYTES

# A snapshot replaces the older one only after this many steps have shown the newer one to be healthy.
_LEAST_INTERVAL = 10
# The update that wrecks a run may take some steps to show in the loss.
_PREFERRED_DISTANCE = 5
_NO_STEP = -1


class NoWayBackError(Exception):
    """Says why the run is not rolled back."""


@dataclass
class _Snapshot:
    copies: HostCopies
    step: int = _NO_STEP
    small: SmallState | None = None


class Rollback(Callback):
    """The step counter and the schedule are not part of a snapshot: like the data, they move on."""

    def __init__(self, adapter: EngineAdapter, settings: GuardConfig, policy: Policy) -> None:
        self._adapter, self._settings, self._policy = adapter, settings, policy
        self._state = TrainingState(adapter)
        self._snapshots = [_Snapshot(HostCopies(adapter.device)) for _ in range(2)]
        self._rollbacks: Counter[int] = Counter()
        self._steps_seen = self._next_snapshot = 0

    def describe_or_refuse(self) -> str:
        """All ranks must call it, and all raise `ConfigError` or none does."""
        size = 2 * (self._state.expected_bytes() + sum(one.nbytes for one in self._buffers().values()))
        own = (socket.gethostname(), size, free_host_bytes(), why_state_cannot_be_restored(self._adapter))
        ranks = list(self._adapter.ranks.gather_objects(own).values())
        instead = 'use on_divergence="raise" under ds-guard supervise, which goes back to a checkpoint'
        if reason := next((reason for *_, reason in ranks if reason), None):
            raise ConfigError(f"this run cannot be rolled back, because {reason}; {instead}")
        needs: Counter[str] = Counter()
        for host, size, *_ in ranks:
            needs[host] += size
        for host, _, free, _ in ranks:
            if needs[host] > free:
                short = f"{gib(needs[host])} of host memory on {host}, which has {gib(free)} free"
                raise ConfigError(f"rollback needs {short}; {instead}")
        most = gib(max(size for _, size, *_ in ranks))
        return (
            f"rollback keeps two snapshots in host memory: {most} a rank, {gib(max(needs.values()))} a node"
        )

    def before_update(self, step: Step) -> None:
        for snapshot in self._snapshots:
            snapshot.copies.wait()

    def after_update(self, step: Step) -> None:
        if step.incident is not None and not step.applied:
            return
        self._steps_seen += 1
        if self._steps_seen < self._next_snapshot or self._policy.healthy_until is not None:
            return
        # A young run changes quickly, so its snapshots come closer together.
        interval = min(self._settings.snapshot_every, max(_LEAST_INTERVAL, self._steps_seen // 2))
        self._next_snapshot = self._steps_seen + interval
        snapshot = min(self._snapshots, key=lambda one: one.step)
        snapshot.step = _NO_STEP
        # The next forward changes the buffers, while the copy may still be under way.
        buffers = {name: buffer.clone() for name, buffer in self._buffers().items()}
        snapshot.copies.fill(self._state.tensors() | buffers)
        snapshot.small, snapshot.step = self._state.small_state(), step.number

    def after_weights_loaded(self) -> None:
        self._next_snapshot = 0
        self._rollbacks.clear()
        for snapshot in self._snapshots:
            snapshot.step = _NO_STEP

    def choose(self, healthy_until: int) -> int:
        """The step to go back to. All ranks must call it, and all get the same step or the same error."""
        held = self._adapter.ranks.gather_numbers([snapshot.step for snapshot in self._snapshots])
        shared = set.intersection(*map(set, held.values()))
        steps = sorted(step for step in shared if _NO_STEP < step <= healthy_until)
        if not steps:
            raise NoWayBackError("there is no snapshot from before it to roll back to")
        is_fit = steps[-1] <= healthy_until - _PREFERRED_DISTANCE
        step = steps[-1] if is_fit else steps[0]
        if self._rollbacks[step] >= self._settings.max_rollbacks:
            raise NoWayBackError(
                f"it went wrong again after {self._rollbacks[step]} rollbacks to step {step}, each on other "
                "batches, so the cause is in the learning rate, the code or all of this data (max_rollbacks)"
            )
        return step

    def restore(self, step: int) -> None:
        """All ranks must call it, once the step's gradients have been dropped."""
        snapshot = next(one for one in self._snapshots if one.step == step)
        assert snapshot.small is not None
        self._state.put_back(snapshot.small)
        snapshot.copies.write_into(self._state.tensors() | self._buffers())
        self._state.spread_weights()
        self._rollbacks[step] += 1
        self._next_snapshot = self._steps_seen + 2 * _LEAST_INTERVAL
        for later in self._snapshots:
            later.step = later.step if later.step <= step else _NO_STEP

    def _buffers(self) -> dict[str, Tensor]:
        """Large ones that no checkpoint holds are caches and masks."""
        return {
            f"{prefix}.{name}": buffer
            for prefix, module in self._adapter.engine.module.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not buffer.is_inference()
            and (buffer.nbytes <= SMALL_TENSOR_BYTES or is_persistent(module, name))
        }
