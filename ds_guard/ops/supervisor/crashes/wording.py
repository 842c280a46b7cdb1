"""Puts a crash into words: who failed and why, what to do, and the place in the user's code."""

from __future__ import annotations

import re
import signal

from ds_guard.logs.errors import Raised
from ds_guard.logs.exits import Process
from ds_guard.ops.supervisor.crashes.causes import Cause, follows_anothers_build
from ds_guard.ops.supervisor.crashes.crash import Crash, headline
from ds_guard.ops.supervisor.processes import PREEMPTION_SIGNALS

_MAX_QUOTED_CHARACTERS = 300
_HOST_MEMORY = "use fewer data-loader workers, offload or pin less, or ask for more host memory"
_DISK = "free some space, or keep fewer checkpoints"
_LAST_LINES = "read the last lines that it printed"
# What follows the name of the process, and the advice.
_WORDS = {
    Cause.EXCEPTION: ("failed", "read this rank's traceback; errors on the other ranks only follow from it"),
    Cause.MISTAKE: ("failed", "correct the script, its arguments or its environment"),
    Cause.WORKER_EXCEPTION: ("failed in a data-loader worker", "correct the dataset's code or data"),
    Cause.GPU_MEMORY: (
        "ran out of GPU memory",
        "lower the micro-batch size or the sequence length, or turn on gradient checkpointing",
    ),
    Cause.HOST_MEMORY: ("ran out of host memory", _HOST_MEMORY),
    Cause.SHARED_MEMORY: (
        "ran out of shared memory for its data loader",
        "enlarge /dev/shm (Docker's --shm-size), or use fewer data-loader workers",
    ),
    Cause.DISK_FULL: ("found the disk full", _DISK),
    Cause.WRITE_FAILED: ("could not write a file, most likely to a full disk,", _DISK),
    Cause.BUILD_FAILED: (
        "could not build {op}",
        "check the compiler, ninja and the CUDA toolkit with ds_report, or install the op prebuilt",
    ),
    Cause.NETWORK: (
        "met a network error",
        "if it lasts, check the network between the nodes, and to whatever the script downloads from",
    ),
    Cause.BUSY_PORT: (
        "found its port busy",
        "end the process that holds the port, or choose another master port",
    ),
    Cause.BUSY_GPU: ("found its GPU busy", "see with nvidia-smi which process holds the GPU"),
    Cause.LOST_GPU: (
        "lost its GPU",
        "check the node with nvidia-smi and for Xid lines in dmesg, and leave it out if the GPU is faulty",
    ),
    Cause.COLLECTIVE_TIMEOUT: (
        "timed out in a collective",
        "find the rank that never made this call; if it is only slow, raise the process group's timeout",
    ),
    Cause.LOST_PEER: (
        "lost its connection to another rank",
        "look for a node that went down, or for a rank whose output does not come here",
    ),
    Cause.LOST_WORKER: (
        "lost a data-loader worker",
        "a killed worker most often lacked host memory: use fewer workers, or 0 to see a worker's own error",
    ),
    Cause.LOST_LAUNCHER: (
        "ended before its ranks did",
        "see what killed it; a script that starts it in the background must wait for it",
    ),
    Cause.KILLED: (
        "was killed by {signal}",
        "look in the scheduler's and the system's logs for what sent the signal",
    ),
    Cause.KILLED_FOR_MEMORY: ("was killed by {signal} because host memory ran out", _HOST_MEMORY),
    Cause.EXITED: ("exited with {status}", _LAST_LINES),
    Cause.LEFT_EARLY: (
        "exited with status 0 while others waited for it",
        "give every rank the same number of batches, and let none leave the loop alone",
    ),
    Cause.ENDED_FIRST: ("ended first, and no error of its own is known", _LAST_LINES),
    Cause.FELL_SILENT: (
        "printed no error, but its peers lost their connection",
        "the launcher may have ended it while it was cleaning up; log its exception before any cleanup",
    ),
}
_SIGNAL_ADVICE = {
    **dict.fromkeys(
        (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL),
        'native code failed; the stack below "Fatal Python error" in its output shows under which line',
    ),
    **dict.fromkeys(
        PREEMPTION_SIGNALS, "have the scheduler warn only the supervisor, as Slurm's --signal=B:USR1 does"
    ),
    signal.SIGBUS: "check that /dev/shm is not full, and that no memory-mapped file was cut short",
    signal.SIGKILL: f"look in dmesg and the scheduler's log; if memory ran out, {_HOST_MEMORY}",
}
_START_UP, _LOADING, _OPTIMIZER = "during start-up", "while loading a checkpoint", "in the optimizer step"
_EVALUATION = "in evaluation"
# The outermost frame that matches decides, because backward can call forward again.
_PHASES = {
    "while saving": r"_?save(_checkpoint|_16bit_model|_model|_pretrained)?",
    _LOADING: r"_?load_checkpoint|deepspeed_load_checkpoint|_load_from_checkpoint",
    _START_UP: r"_?initialize|from_pretrained|_prepare_deepspeed",
    _EVALUATION: r"_?evaluate|predict|eval_batch|generate|validation_step",
    _OPTIMIZER: r"_take_model_step",
    "in the backward pass": r"backward|_exec_backward_pass",
    "in the forward pass": r"forward|_call_impl|_exec_forward_pass",
}
_GPU_MEMORY_ADVICE = {
    **dict.fromkeys(
        (_START_UP, _LOADING, _OPTIMIZER),
        "use a higher ZeRO stage, offload or more GPUs; a smaller batch saves little in this phase",
    ),
    _EVALUATION: "lower the evaluation batch size, and keep predictions off the GPU",
}
_NCCL_TIMEOUT = re.compile(r"SeqNum=(\d+), OpType=(\w+).*?Timeout\(ms\)=(\d{1,12})")
_COMPILER_ERROR = re.compile(r"(?m)^.*(?:\berror\b ?:|\bfatal +:|not found$|cannot find -l).*")


def describe(crash: Crash) -> str:
    """Return the cause in the first line, advice in the second, and the place in a third if it is known."""
    what, advice = _WORDS[crash.cause]
    number, phase = crash.fatal_signal, _phase(crash.raised) if crash.raised else ""
    what = what.format(
        op=crash.op or "an op",
        signal=number and f"signal {number.value} ({number.name})",
        status="a failure that the command's status hides"
        if crash.exit_code is None
        else f"status {crash.exit_code}",
    )
    first = " ".join(filter(None, [_name(crash.process), what, phase])).rstrip(",")
    if crash.cause is Cause.KILLED and number:
        first += ", perhaps for host memory" if number is signal.SIGKILL else ""
        advice = _SIGNAL_ADVICE.get(number, advice)
    elif crash.cause is Cause.GPU_MEMORY:
        advice = _GPU_MEMORY_ADVICE.get(phase, advice)
    if crash.awaited_rank is not None:
        first += f", waiting for rank {crash.awaited_rank}"
    if crash.raised:
        first += f": {_shortened(_detail(crash, crash.raised))}"
    elif crash.logged:
        first += f", after this was logged: {_shortened(headline(crash.logged))}"
    lines = [first, advice]
    if frame := crash.own_frame:
        lines.append(f"at {frame.path}:{frame.line}" + (frame.function and f", in {frame.function}"))
    return "\n".join(lines)


def _name(process: Process) -> str:
    if process.role != "rank":
        return f"the {process.role}"
    if process.rank is not None:
        return f"rank {process.rank}"
    if process.local_rank is not None:
        return f"local rank {process.local_rank}"
    name = "a rank" if process.task is None else f"task {process.task}"
    return f"{name} on {process.host}" if process.host else name


def _detail(crash: Crash, raised: Raised) -> str:
    if memory := crash.gpu_memory:
        sizes = {"requested": memory.requested, "free": memory.free, "in all": memory.total}
        sizes["held by PyTorch"] = memory.held
        return ", ".join(f"{size} {label}" for label, size in sizes.items() if size) or headline(raised)
    if crash.cause is Cause.COLLECTIVE_TIMEOUT and (match := _NCCL_TIMEOUT.search(raised.text)):
        return f"{match[2]} number {match[1]}, after {int(match[3]) / 1000:g} s"
    if crash.cause is Cause.BUILD_FAILED and follows_anothers_build(raised):
        return "it waited for another process's build, which left no library"
    if crash.cause is Cause.BUILD_FAILED and (match := _COMPILER_ERROR.search("\n".join(raised.lines[1:]))):
        return match[0].strip()
    return headline(raised)


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_QUOTED_CHARACTERS else text[: _MAX_QUOTED_CHARACTERS - 3] + "..."


def _phase(raised: Raised) -> str:
    # Accelerate takes the optimizer's step inside its `backward`, and a script's `step` can be anything.
    for path, _, function in raised.frames:
        if function == "backward" and "accelerate/" in path:
            continue
        if function in ("step", "wrapper") and re.search(r"torch/optim/|deepspeed/runtime/", path):
            return _OPTIMIZER
        for phase, pattern in _PHASES.items():
            if re.fullmatch(pattern, function):
                return phase
    return ""
