"""The processor time that ds_guard's own code takes, as a share of the rest of a healthy step.

python -m benchmarks.guard_share

This resolves far smaller costs than step_overhead does on a shared machine. It leaves out what that one
includes: waiting in the collective, torch's cost of calling a hook, and effects on the caches.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks.step_overhead import MODELS, WARM_UP, keep_freed_memory, make_timed_engine
from ds_guard.runtime.guard import Guard
from ds_guard.runtime.observation.gradients import EagerWatch
from ds_guard.runtime.observation.observer import Observer
from tests.support.ranks import Ranks

STEPS = 12


class Stopwatch:
    seconds = 0.0

    def timed(self, function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.thread_time()
            result = function(*args, **kwargs)
            self.seconds += sign * (time.thread_time() - start)
            return result

        return call

    def without_inner(self, around: Callable[..., Any]) -> Callable[..., Any]:
        """For a wrapper, whose first argument is DeepSpeed's own method."""
        return self.timed(
            lambda owner, inner, *args, **kwargs: around(owner, self.timed(inner, -1), *args, **kwargs)
        )


def measure(model: str, stage: int, run_dir: str) -> float:
    watch = Stopwatch()
    hook_for = EagerWatch._hook_for
    EagerWatch._hook_for = lambda owner, index: watch.timed(hook_for(owner, index))
    Observer._around_forward = watch.without_inner(Observer._around_forward)
    Observer._around_backward = watch.without_inner(Observer._around_backward)
    Guard._around_optimizer_step = watch.without_inner(Guard._around_optimizer_step)
    engine = make_timed_engine(model, stage, True, run_dir)
    shares = []
    for _ in range(WARM_UP + STEPS):
        watch.seconds, start = 0.0, time.perf_counter()
        engine.backward(MODELS[model][1](engine))
        engine.step()
        shares.append(watch.seconds / (time.perf_counter() - start - watch.seconds))
    return statistics.median(shares[WARM_UP:])


def main() -> None:
    keep_freed_memory()
    model = next(iter(MODELS))
    for stage in (0, 2, 3):
        with contextlib.closing(Ranks(2, quiet=True)) as ranks, tempfile.TemporaryDirectory() as run_dir:
            print(
                f"{model}, ZeRO-{stage}: {max(ranks.run(measure, model, stage, run_dir, timeout=900)):.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
