"""Asks Slurm about the job that the supervisor runs in, and signals the steps of its `srun`."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import psutil

_ANSWER_SECONDS = 20.0
_POLL_SECONDS = 2.0
# A process that cannot be killed keeps its job COMPLETING until someone restarts the node.
_EPILOG_SECONDS = 600.0
_SIGNAL_TO_TASKS = re.compile(
    r"^#SBATCH(?:[ \t][^#\n]*)?[ \t]--signal[= ](?:R:)?(?:SIG)?(\w+)(?:@(\d+))?(?=\s|$)", re.MULTILINE
)
# Both are in sbatch's manual.
_DEFAULT_LEAD_SECONDS = _EARLY_SECONDS = 60


class JobState(NamedTuple):
    is_running: bool
    is_timed_out: bool
    """Slurm lets it run on for a while then, but starts no further step."""
    is_preempted: bool
    is_requeued: bool
    """Slurm has already put it back in the queue."""
    allows_requeue: bool
    seconds_left: float

    @property
    def is_being_ended(self) -> bool:
        """Whether Slurm signals its tasks. In a pre-emption's grace time, it signals nothing else."""
        return self.is_preempted or not self.is_running


def job_name() -> str | None:
    """Return the job's id. The plain id of an array's last task would stand for the whole array."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


def job_state() -> JobState | None:
    """Return None outside a job, and where Slurm does not answer."""
    job = job_name()
    fields = next(iter(_show("job", job)), {}) if job else {}
    if "JobState" not in fields:
        return None
    is_running = fields["JobState"] not in ("COMPLETING", "CANCELLED", "TIMEOUT", "PREEMPTED", "PENDING")
    end = fields.get("EndTime", "")
    seconds_left = int(end) - time.time() if end.isdecimal() else math.inf
    return JobState(
        is_running=is_running,
        is_timed_out=fields.get("Reason") == "TimeLimit" or (is_running and seconds_left <= 0),
        is_preempted=fields.get("PreemptTime", "None") != "None",
        is_requeued=fields.get("Restarts", "0") != os.environ.get("SLURM_RESTART_COUNT", "0"),
        allows_requeue=fields.get("Requeue") == "1",
        seconds_left=seconds_left,
    )


def batch_script() -> str:
    """Return the text of the job's script, if this process is part of it and not of a step."""
    job = job_name()
    is_batch = job and "SLURM_STEP_ID" not in os.environ
    return (is_batch and _ask("scontrol", "write", "batch_script", str(job), "-")) or ""


def warning_to_tasks(job: JobState) -> int | None:
    """Return the signal that is due by now if `--signal` has no `B:`. Only the job's tasks receive it."""
    match = _SIGNAL_TO_TASKS.search(batch_script())
    if match is None or job.seconds_left > int(match[2] or _DEFAULT_LEAD_SECONDS) + _EARLY_SECONDS:
        return None
    named = (one for one in signal.Signals if match[1].upper() in (str(one.value), one.name[3:]))
    return next(named, None)


def srun_sessions(processes: Iterable[psutil.Process]) -> set[int]:
    """Return the session of each `srun` among these. Slurm records it with a job that `srun` allocates."""
    sessions = set()
    for srun in filter(_is_srun, processes):
        with contextlib.suppress(ProcessLookupError):
            sessions.add(os.getsid(srun.pid))
    return sessions


def cancelled_job(sessions: Collection[int], is_interrupted: Callable[[], bool]) -> str | None:
    """Return the last job that these sessions have allocated, if someone has cancelled it.

    Slurm shows how a job ended only once its nodes have run their epilogs, so this waits for them.
    """
    deadline = time.monotonic() + _EPILOG_SECONDS
    while sessions:
        job, state = _last_job_of(sessions)
        if state != "COMPLETING" or is_interrupted() or time.monotonic() > deadline:
            return job if state == "CANCELLED" else None
        time.sleep(_POLL_SECONDS)
    return None


def _last_job_of(sessions: Collection[int]) -> tuple[str, str]:
    """Return its id and its state, or empty ones."""
    options = ("--noheader", "--all", "--states=all", "--sort=-i", "--Format=JobID,AllocSID,State")
    listed = _ask("squeue", f"--user={os.getuid()}", *options) or ""
    for job, session, state in re.findall(r"^(\d+) +(\d+) +(\w+)", listed, re.MULTILINE):
        if int(session) in sessions and job != os.environ.get("SLURM_JOB_ID"):
            return job, state
    return "", ""


def requeue() -> bool:
    """Put the job back in the queue, which ends this allocation. Returns whether Slurm has done so."""
    return _ask("scontrol", "requeue", str(job_name())) is not None


def signal_steps(processes: Iterable[psutil.Process], number: int) -> set[psutil.Process]:
    """Signal the tasks of each `srun` among these. Returns the `srun` processes that now need no signal.

    `srun` itself would answer SIGTERM by killing its tasks at once, and SIGINT by printing their status.
    """
    sruns = set(filter(_is_srun, processes))
    by_address = {f"{socket.gethostname().partition('.')[0]}:{one.pid}": one for one in sruns}
    reached = set()
    for fields in _show("step", job_name()) if sruns else ():
        host, _, pid = fields.get("SrunHost:Pid", "").rpartition(":")
        if srun := by_address.get(f"{host.partition('.')[0]}:{pid}"):
            # It fails where Slurm is ending the job, and has signalled the tasks itself.
            _ask("scancel", "--signal", signal.Signals(number).name.removeprefix("SIG"), fields["StepId"])
            with contextlib.suppress(psutil.Error):
                reached |= {srun, *sruns.intersection(srun.children())}
    return reached


def _is_srun(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.name() == "srun"
    return False


def _show(kind: str, job: str | None) -> list[dict[str, str]]:
    text = _ask("scontrol", "--oneliner", "show", kind, *filter(None, [job])) or ""
    return [dict(re.findall(r"([^\s=]+)=(\S*)", line)) for line in text.splitlines()]


def _ask(*command: str) -> str | None:
    """Return what one of Slurm's commands prints, or None if it fails."""
    # These variables would add filters and prompts that are meant for the user's own calls.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("SCANCEL_", "SQUEUE_"))
    }
    try:
        return subprocess.run(
            command,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
            check=True,
            start_new_session=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
