"""Puts a Slurm job back in the queue when its allocation ends before its training does."""

from __future__ import annotations

import re
from collections.abc import Callable

from ds_guard.ops.supervisor import slurm
from ds_guard.ops.supervisor.messages import say

# Slurm calls nearly every job requeueable, so only the script shows that its author wants it.
_ASKS_FOR_REQUEUE = re.compile(r"^#SBATCH(?:[ \t][^#\n]*)?[ \t]--requeue\b", re.MULTILINE)


class Requeue:
    """Requeues at most once, and never a job that someone has cancelled."""

    def __init__(self, has_progressed: Callable[[], bool]) -> None:
        """`has_progressed` tells whether the next allocation would begin further on than this one did."""
        self._has_progressed = has_progressed
        self._is_wanted = bool(_ASKS_FOR_REQUEUE.search(slurm.batch_script()))

    def while_stopping(self) -> None:
        """Requeue if that is due already. Slurm may kill the supervisor before the command has left."""
        state = self._state()
        # Requeueing a job that still runs would cut its grace time short.
        if state and not state.is_running and (state.is_preempted or self._has_progressed()):
            self._requeue_if(state.is_timed_out or state.is_preempted)

    def after_stopping(self, has_left_on_a_warning: bool) -> None:
        if (state := self._state()) is None:
            return
        is_out_of_time = state.is_timed_out or (has_left_on_a_warning and state.is_running)
        if is_out_of_time and not state.is_preempted and not self._has_progressed():
            say(
                "the job is not requeued, because no further checkpoint was seen in this allocation",
                "the next one would begin where this one did; save more often, or ask for more time",
                "if a command without ds_guard did save, name its folder with --checkpoint-dir",
            )
        else:
            self._requeue_if(is_out_of_time or state.is_preempted)

    def _state(self) -> slurm.JobState | None:
        state = slurm.job_state() if self._is_wanted else None
        return state if state and state.allows_requeue and not state.is_requeued else None

    def _requeue_if(self, is_due: bool) -> None:
        if is_due and slurm.requeue():
            self._is_wanted = False
            say(f"job {slurm.job_name()} is requeued, and goes on in its next allocation")
        elif is_due:
            say(f"Slurm did not requeue job {slurm.job_name()}; submit it again to go on")
