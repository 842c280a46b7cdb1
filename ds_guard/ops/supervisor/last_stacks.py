"""Takes the stacks of processes that stall in start-up, where no engine writes a heartbeat yet.

The command runs with PYTHONFAULTHANDLER set, so Python prints its stack when it is aborted.
"""

from __future__ import annotations

import contextlib
import re
import resource
import signal
import stat
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from ds_guard.liveness.stacks import Frame, format_stack
from ds_guard.logs.reader import LogReader
from ds_guard.ops.supervisor.handlers import catches
from ds_guard.ops.supervisor.processes import ProcessTree, is_python, is_running, send
from ds_guard.ops.supervisor.slurm import signal_steps

_MAX_PROCESSES = 16
_DUMP_SECONDS = 2.0
_INTERRUPT_SECONDS = 10.0
_MAX_DUMP_BYTES = 2**20
_SHOWN_FRAMES = 40
_WAITS_FOR_ANOTHER = re.compile(
    r"/torch/distributed/|/deepspeed/(?:comm|launcher)/|/file_baton\.py|/subprocess\.py|/multiprocessing/"
)


class Stack(NamedTuple):
    rank: int | None
    frames: tuple[Frame, ...]
    """Innermost first."""

    @property
    def is_waiting(self) -> bool:
        return bool(_WAITS_FOR_ANOTHER.search(self.frames[0].path))

    def __str__(self) -> str:
        return format_stack(reversed(self.frames[:_SHOWN_FRAMES]))


def abort_for_stacks(tree: ProcessTree, ranks: Mapping[psutil.Process, int], log: LogReader) -> list[Stack]:
    """Abort the ranks, or else the Python processes, and return their stacks. The tree must then be ended."""
    if stacks := _interrupt_slurm_tasks(tree, log):
        return stacks
    programs = sorted(filter(is_python, tree.members()), key=lambda process: process.pid)
    able = [process for process in programs if catches(process, signal.SIGABRT)]
    chosen = ([process for process in able if process in ranks] or able)[:_MAX_PROCESSES]
    if not chosen:
        return []
    # Frozen, they cannot answer each other's deaths. One at a time, they cannot mix their lines.
    send(programs, signal.SIGSTOP)
    tree.build_locks.look(programs)
    log.tracebacks.dumps.clear()
    stacks = [Stack(ranks.get(process), _abort(process, tree, log)) for process in chosen]
    return [stack for stack in stacks if stack.frames]


def most_telling(stacks: Sequence[Stack], log: LogReader) -> Stack | None:
    """Return the stack that waits for no other process, and that the fewest share.

    A filter such as grep passes the dumps on only as the command ends, so they are in `log` with no rank.
    """
    stacks = stacks or [Stack(None, tuple(frames)) for frames in log.tracebacks.dumps if frames]
    alike = Counter(stack.frames for stack in stacks)
    best = min(stacks, key=lambda stack: (stack.is_waiting, alike[stack.frames]), default=None)
    stands_out = best and (len(alike) > 1 or len(stacks) == 1) and not best.is_waiting
    return best if stands_out or best is None else best._replace(rank=None)


def _interrupt_slurm_tasks(tree: ProcessTree, log: LogReader) -> list[Stack]:
    """Send Ctrl-C to tasks on other nodes. Python then prints its stack, and torch removes a build's lock."""
    sruns, deadline = signal_steps(tree.members(), signal.SIGINT), time.monotonic() + _INTERRUPT_SECONDS
    while any(map(is_running, sruns)) and time.monotonic() < deadline:
        tree.relay()
    tree.drain()
    interrupted = [error for error in log.tracebacks.errors if error.chain[0].name == "KeyboardInterrupt"]
    return [
        Stack(one.rank, tuple(reversed(one.chain[0].frames)))
        for one in interrupted
        if sruns and one.chain[0].frames
    ]


def _abort(process: psutil.Process, tree: ProcessTree, log: LogReader) -> tuple[Frame, ...]:
    dumps = log.tracebacks.dumps
    earlier = len(dumps)
    with contextlib.ExitStack() as files:
        own_log = None
        with contextlib.suppress(OSError):
            if stat.S_ISREG((stderr := Path(f"/proc/{process.pid}/fd/2")).stat().st_mode):
                own_log = files.enter_context(stderr.open("rb"))
                own_log.seek(0, 2)
        if not _forbid_core_dump(process):
            return ()
        send([process], signal.SIGABRT, signal.SIGCONT)
        deadline = time.monotonic() + _DUMP_SECONDS
        while is_running(process) and time.monotonic() < deadline:
            tree.relay()
        tree.relay()
        if own_log:  # the rank's output is redirected
            reader = LogReader()
            reader.feed(own_log.read(_MAX_DUMP_BYTES))
            dumps, earlier = reader.tracebacks.dumps, 0
    return tuple(dumps[-1]) if len(dumps) > earlier else ()


def _forbid_core_dump(process: psutil.Process) -> bool:
    """Set the limit to one byte, which unlike 0 also stops a dump that the kernel would pipe to a program."""
    with contextlib.suppress(psutil.Error, OSError):
        limit = 1 if process.rlimit(resource.RLIMIT_CORE)[1] else 0
        process.rlimit(resource.RLIMIT_CORE, (limit, limit))
        return True
    return False
