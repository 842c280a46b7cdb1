"""Times the parts of a step in which a rank waits for no other, and finds one that is steadily slower."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, Literal

import torch

from ds_guard.liveness.heartbeats import Pace
from ds_guard.runtime.adapters.module_order import ModuleOrder
from ds_guard.runtime.callbacks import BackwardPass, Callback, ForwardCall, Step
from ds_guard.runtime.failures import never_failing

MIN_SAMPLES = 20
_SLOW_SHARE_OF_STEP = 0.1
_SLOW_SECONDS = 0.01
# Noting a time takes some microseconds, so this keeps the cost near a thousandth.
_SECONDS_PER_NOTED_TIME = 0.01
_MAX_NOTED_TIMES = 10_000

Part = Literal["between passes", "model", "waiting"]


class PaceTimer(Callback):
    """Every rank's whole step takes as long as the slowest's, so reductions and fetches are left out.

    A GPU lags behind its host, so there the times are CUDA events, which are read once they have passed.
    """

    def __init__(self, device: Any, samples: deque[tuple[float, float]], zero3: ModuleOrder | None) -> None:
        self._device = torch.device(device)
        self._samples = samples
        self._zero3 = zero3
        self._times: list[tuple[Part, Any]] = []
        """When each part began. Empty in a step that is not timed."""
        self._began = 0.0
        self._stride = 1

    def before_forward(self, call: ForwardCall) -> None:
        self._begin("model")

    def before_reduction(self) -> None:
        self._begin("waiting")

    def after_backward(self, backward: BackwardPass) -> None:
        # Without a reduction the ranks are not level, and one could wait for another in the script's code.
        if self._times and self._times[-1][0] == "waiting":
            self._begin("between passes")

    def before_update(self, step: Step) -> None:
        self._begin("waiting")

    def after_update(self, step: Step) -> None:
        if self._times:
            self._end_timed_step()
        if step.number % self._stride == 0:
            self._began, self._times = time.monotonic(), [("between passes", self._now())]
            if self._zero3:
                self._zero3.watch_fetches(lambda: self._begin("waiting"), lambda: self._begin("model"))

    def _begin(self, part: Part) -> None:
        if self._times and self._times[-1][0] != part and len(self._times) < _MAX_NOTED_TIMES:
            with never_failing("timing a step"):
                self._times.append((part, self._now()))

    def _end_timed_step(self) -> None:
        times, self._times = self._times, []
        if self._zero3:
            self._zero3.stop_watching_fetches()
        # A power of two, so that the ranks time the same steps and do not hold each other up in turn.
        steps = len(times) * _SECONDS_PER_NOTED_TIME / max(time.monotonic() - self._began, 1e-4)
        self._stride = 2 ** max(0, math.ceil(math.log2(steps)))
        on_device = self._device.type == "cuda"
        if on_device and not all(event.query() for _, event in times):
            return
        seconds = {"between passes": 0.0, "model": 0.0, "waiting": 0.0}
        for (part, start), (_, end) in itertools.pairwise(times):
            seconds[part] += start.elapsed_time(end) / 1000 if on_device else end - start
        self._samples.append((seconds["between passes"], seconds["between passes"] + seconds["model"]))

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.monotonic()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def take_pace(samples: deque[tuple[float, float]], step_seconds: float) -> Pace:
    """Uses up the samples."""
    columns = zip(*[samples.popleft() for _ in range(len(samples))], strict=True)
    between, in_all = (statistics.quantiles(column, n=4) for column in columns)
    return Pace(
        step_seconds=step_seconds, between_passes=(between[0], between[1]), in_all=(in_all[0], in_all[1])
    )


def slow_ranks(paces: Mapping[int, Pace]) -> dict[int, str]:
    """The ranks that lag behind the usual rank in three steps out of four, and what to say of each."""
    step = statistics.median_low(pace.step_seconds for pace in paces.values())
    # Ranks that train together have steps of the same length. Others train another model.
    peers = {
        rank: pace for rank, pace in paces.items() if math.isclose(pace.step_seconds, step, rel_tol=0.25)
    }
    limit = max(_SLOW_SHARE_OF_STEP * step, _SLOW_SECONDS)
    between = _lags({rank: pace.between_passes for rank, pace in peers.items()})
    in_all = _lags({rank: pace.in_all for rank, pace in peers.items()})
    found = {}
    for rank in sorted(peers, key=lambda rank: -max(between[rank], in_all[rank])):
        lag = max(between[rank], in_all[rank])
        if lag > limit:
            where = (
                "between passes; check its data loading and logging"
                if between[rank] > lag / 2
                else "in its passes; check its device and its batches"
            )
            found[rank] = (
                f"rank {rank} is steadily slower than its peers: {lag:.3g} s of a {step:.3g} s step, {where}"
            )
    return found


def _lags(quartiles: Mapping[int, tuple[float, float]]) -> dict[int, float]:
    usual = statistics.median_low(median for _, median in quartiles.values())
    return {rank: lower - usual for rank, (lower, _) in quartiles.items()}
