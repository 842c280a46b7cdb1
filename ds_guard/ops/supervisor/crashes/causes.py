"""The kinds of error that end a rank, each with its wording and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from ds_guard.logs.printed import Error, Raised

_MAX_QUOTED_CHARACTERS = 300
_SIZE = r"([\d.]+ (?:[KMGT]iB|bytes))"
_GPU_SIZES = {
    "{} requested": rf"Tried to allocate {_SIZE}",
    "{} free": rf"{_SIZE} (?:is )?free",
    "{} in all": rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity",
    "{} held by PyTorch": rf"{_SIZE} (?:is allocated by PyTorch|already allocated)",
}
# The outermost frame that matches decides, because backward can call forward again.
_PHASES = {
    "while saving": r"_?save(_checkpoint|_16bit_model|_model|_pretrained)?",
    "while loading a checkpoint": r"_?load_checkpoint|deepspeed_load_checkpoint|_load_from_checkpoint",
    "during start-up": r"_?initialize|from_pretrained|_prepare_deepspeed",
    "in evaluation": r"_?evaluate|predict|eval_batch|generate|validation_step",
    "in the optimizer step": r"_take_model_step",
    "in the backward pass": r"backward|_exec_backward_pass",
    "in the forward pass": r"forward|_call_impl|_exec_forward_pass",
}
_LIBRARY = re.compile(r"/(?:site|dist)-packages/|/lib/python3|/ds_guard/|^<frozen")
_ECHO = re.compile(
    r"Connection (?:closed|reset) by peer|Connection was likely closed|ncclRemoteError|remote process exit"
    r"|NCCL communicator was aborted|(?:gloo|DistNetworkError|DistBackendError).*(?:Broken pipe|Socket closed"
    r"|Connection reset|Read error|pair closure)"
)
_DISTRIBUTED = re.compile(r"gloo|NCCL|nccl|Dist\w+Error|c10d|by peer \[")
HOST_MEMORY_ADVICE = "use fewer data-loader workers, offload or pin less, or ask for more host memory"


def quote(raised: Raised) -> str:
    lines = [line.strip() for line in raised.lines if line.strip()] or [""]
    # A data loader wraps its worker's error, which is the last line that is not part of a frame.
    own = [line for line in raised.lines[2:] if re.match(r"[\w.]+(: |$)", line)]
    if "in DataLoader worker" in lines[0] and own:
        text = own[-1]
    else:
        text = ": ".join(
            filter(None, [raised.name, re.sub(r"^\[[^\]]*\.(cc|cpp|h):\d+\] (\. )?", "", lines[0])])
        )
    return text if len(text) <= _MAX_QUOTED_CHARACTERS else text[: _MAX_QUOTED_CHARACTERS - 3] + "..."


def _gpu_sizes(raised: Raised) -> str:
    found = {label: re.search(pattern, raised.text) for label, pattern in _GPU_SIZES.items()}
    sizes = [label.format(match[match.lastindex or 0]) for label, match in found.items() if match]
    return ", ".join(sizes) or quote(raised)


def _collective(raised: Raised) -> str:
    match = re.search(r"SeqNum=(\d+), OpType=(\w+).*?Timeout\(ms\)=(\d{1,12})", raised.text)
    return f"{match[2]} number {match[1]}, after {int(match[3]) / 1000:g} s" if match else quote(raised)


@dataclass(frozen=True)
class Cause:
    pattern: str
    what: str
    """Follows the rank's name."""
    advice: str
    detail: Callable[[Raised], str] = quote


GPU_MEMORY = Cause(
    r"(?:CUDA|HIP|XPU|NPU) (?:error: )?out of memory|Cuda failure.*out of memory|CUBLAS_STATUS_ALLOC_FAILED",
    "ran out of GPU memory",
    "lower the micro-batch size or the sequence length, or turn on gradient checkpointing",
    _gpu_sizes,
)
TIMEOUT = Cause(
    r"Watchdog caught collective|Timed out waiting \d+ms for (?:send|recv)|monitoredBarrier",
    "timed out in a collective",
    "find the rank that never made this call; if it is only slow, raise the process group's timeout",
    _collective,
)
MISTAKE = Cause(
    r"\A(?:ImportError|ModuleNotFoundError|SyntaxError|IndentationError|TabError|TypeError|ArgumentError)\b"
    r"|\A[\w.-]+: error: |\A(?:can't open file|No module named|Error while finding module) "
    r"|\AError: |not used by the HfArgumentParser",
    "failed",
    "correct the script, its arguments or its environment",
)
PLAIN = Cause("", "failed", "read this rank's traceback; errors on the other ranks only follow from it")
ECHO = Cause(
    "",
    "lost its connection to another rank",
    "look for a node that went down, or for a rank whose output does not come here",
)
_CAUSES = (
    GPU_MEMORY,
    Cause(
        r"insufficient shared memory|out of shared memory|</torch_\w+>|unable to allocate shared memory",
        "ran out of shared memory for its data loader",
        "enlarge /dev/shm (Docker's --shm-size), or use fewer data-loader workers",
    ),
    Cause(
        r"DataLoader worker \(pid",
        "lost a data-loader worker",
        "a killed worker most often lacked host memory: use fewer workers, or 0 to see a worker's own error",
    ),
    Cause(
        r"\A\w*MemoryError\b(?<!OutOfMemoryError)|DefaultCPUAllocator: "
        r"|Cannot allocate memory|std::bad_alloc",
        "ran out of host memory",
        HOST_MEMORY_ADVICE,
    ),
    Cause(
        r"No space left on device|Disk quota exceeded",
        "found the disk full",
        "free some space, or keep fewer checkpoints",
    ),
    Cause(
        r"PytorchStreamWriter failed writing|inline_container.*unexpected pos",
        "could not write a file, most likely to a full disk,",
        "free some space, or keep fewer checkpoints",
    ),
    Cause(
        r"busy or unavailable|cudaErrorDevicesUnavailable",
        "found its GPU busy",
        "see with nvidia-smi which process holds the GPU",
    ),
    Cause(
        r"fallen off the bus|GPU is lost|uncorrectable (?:ECC|NVLink) error|unspecified launch failure"
        r"|CUDA error: unknown error|CUDA unknown error|no CUDA-capable device|No CUDA GPUs are available",
        "lost its GPU",
        "check the node with nvidia-smi and for Xid lines in dmesg, and leave it out if the GPU is faulty",
    ),
    TIMEOUT,
    Cause(
        r"EADDRINUSE|[Aa]ddress already in use|another process is utilizing it",
        "found its port busy",
        "end the process that holds the port, or choose another master port",
    ),
    Cause(
        r"\A(?:\w*Connection\w*Error|Dist(?:Network|Store)Error|Rendezvous\w+Error|gaierror|URLError|HTTPError"
        r"|HfHubHTTPError|(?:Read|Connect)Timeout\w*)\b|Network is unreachable|No route to host"
        r"|ncclSystemError|Connection (?:refused|timed out)|Temporary failure in name resolution",
        "met a network error",
        "if it lasts, check the network between the nodes, and to whatever the script downloads from",
    ),
    Cause(
        r"Caught \w+ in DataLoader worker",
        "failed in a data-loader worker",
        "correct the dataset's code or data",
    ),
)


def recognise(error: Error) -> tuple[Cause, Raised]:
    """The error's cause, and the exception in its chain that shows it."""
    if _is_echo(error.chain[0]):  # whatever was raised while it was handled follows from it too
        return ECHO, error.chain[0]
    own = [raised for raised in error.chain if not _is_echo(raised)]
    for cause in _CAUSES:
        for raised in own:
            if re.search(cause.pattern, raised.text):
                return cause, raised
    return MISTAKE if re.search(MISTAKE.pattern, own[-1].text) else PLAIN, own[-1]


def describe(who: str, cause: Cause, raised: Raised, waits_for: str = "") -> str:
    """The first line, one of advice, and the place in the user's code."""
    phase = _phase(raised)
    what = " ".join(filter(None, [who, cause.what, phase])).rstrip(",")
    advice = cause.advice
    if cause is GPU_MEMORY and phase in (
        "during start-up",
        "in the optimizer step",
        "while loading a checkpoint",
    ):
        advice = "use a higher ZeRO stage, offload or more GPUs; a smaller batch saves little in this phase"
    elif cause is GPU_MEMORY and phase == "in evaluation":
        advice = "lower the evaluation batch size, and keep predictions off the GPU"
    lines = [f"{what}{waits_for and f', waiting for {waits_for}'}: {cause.detail(raised)}", advice]
    if frames := [frame for frame in raised.frames if not _LIBRARY.search(frame[0])]:
        file, line, function = frames[-1]
        lines.append(f"at {file}:{line}" + (function and f", in {function}"))
    return "\n".join(lines)


def _is_echo(raised: Raised) -> bool:
    """Whether it only says that another rank has gone."""
    return bool(_ECHO.search(raised.text) and _DISTRIBUTED.search(raised.text))


def _phase(raised: Raised) -> str:
    # Accelerate takes the optimizer's step inside its `backward`, and a script's `step` can be anything.
    frames = [frame for frame in raised.frames if not (frame[2] == "backward" and "accelerate/" in frame[0])]
    for file, _, function in frames:
        if function in ("step", "wrapper") and re.search(r"torch/optim/|deepspeed/runtime/", file):
            return "in the optimizer step"
        for phase, pattern in _PHASES.items():
            if re.fullmatch(pattern, function):
                return phase
    return ""
