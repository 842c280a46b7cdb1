"""The causes of a crash, and how each is recognised in an error."""

from __future__ import annotations

import enum
import re

from ds_guard.logs.errors import Error, Raised


class Cause(enum.Enum):
    EXCEPTION = enum.auto()
    """Any exception that has no cause of its own here."""
    MISTAKE = enum.auto()
    """An import, syntax, argument or type error."""
    WORKER_EXCEPTION = enum.auto()
    GPU_MEMORY = enum.auto()
    HOST_MEMORY = enum.auto()
    SHARED_MEMORY = enum.auto()
    DISK_FULL = enum.auto()
    WRITE_FAILED = enum.auto()
    """torch could not write a file and does not say why. Most often the disk is full."""
    BUILD_FAILED = enum.auto()
    NETWORK = enum.auto()
    BUSY_PORT = enum.auto()
    BUSY_GPU = enum.auto()
    LOST_GPU = enum.auto()
    COLLECTIVE_TIMEOUT = enum.auto()
    LOST_PEER = enum.auto()
    LOST_WORKER = enum.auto()
    LOST_LAUNCHER = enum.auto()
    KILLED = enum.auto()
    KILLED_FOR_MEMORY = enum.auto()
    """Killed while Slurm or the kernel counted a kill for host memory."""
    EXITED = enum.auto()
    """It left with a failing status, and no error of its own is known."""
    LEFT_EARLY = enum.auto()
    """It left with status 0 while its peers waited for it."""
    ENDED_FIRST = enum.auto()
    """Only the order in which the ranks ended points to it."""
    FELL_SILENT = enum.auto()
    """Only its peers' lost connections point to it."""


TRANSIENT = frozenset(
    {
        *(Cause.NETWORK, Cause.BUSY_PORT, Cause.BUSY_GPU, Cause.LOST_GPU, Cause.COLLECTIVE_TIMEOUT),
        *(Cause.LOST_PEER, Cause.LOST_WORKER, Cause.LOST_LAUNCHER, Cause.FELL_SILENT),
        *(Cause.KILLED, Cause.KILLED_FOR_MEMORY),
    }
)
"""Those that a retry can help, however often they have come."""

_ECHO = re.compile(
    r"Connection (?:closed|reset) by peer|Connection was likely closed|ncclRemoteError|remote process exit"
    r"|NCCL communicator was aborted|(?:gloo|DistNetworkError|DistBackendError).*(?:Broken pipe|Socket closed"
    r"|Connection reset|Read error|pair closure)"
)
_DISTRIBUTED = re.compile(r"gloo|NCCL|nccl|Dist\w+Error|c10d|by peer \[")
_MISTAKE = re.compile(
    r"\A(?:ImportError|ModuleNotFoundError|SyntaxError|IndentationError|TabError|TypeError|ArgumentError)\b"
    r"|\A[\w.-]+: error: |\A(?:can't open file|No module named|Error while finding module) "
    r"|\AError: |not used by the HfArgumentParser"
)
_NETWORK_LIBRARIES = (
    r"socket|ssl|http\.client|urllib\.error|urllib3|requests|httpx\d*|httpcore\d*|aiohttp|websockets?|grpc|h2"
    r"|botocore|aiobotocore|boto3|s3transfer|gcsfs|google\.(?:api_core|auth|resumable_media)|azure\.core"
    r"|paramiko|redis|pycurl"
)
# An exception's name begins the text, or a line of a data-loader worker's quoted traceback.
_NETWORK = (
    rf"(?m)^(?:{_NETWORK_LIBRARIES})(?:\.\w+)+(?::|$)"
    r"|^(?:\w+\.)*(?:\w*(?:Connect(?:ion|or)?|Disconnected|Network|HTTP|Http|SSL|Rendezvous|Rpc)\w*Error"
    r"|\w*Timeout(?:Error)?|DistStoreError|gaierror|URLError|BrokenPipeError|CommError|RateLimitError"
    r"|LocalEntryNotFoundError)(?::|$)"
    r"|Network is (?:unreachable|down)|No route to host|ncclSystemError|Stale file handle"
    r"|[Cc]onnection (?:refused|timed out|reset|aborted|broken|error)|(?:Read|operation|[Rr]equest) timed out"
    r"|failure in name resolution|Name or service not known|Max retries exceeded|Server disconnected"
    r"|(?:[Cc]ouldn't|[Cc]ould not|[Cc]annot|[Ff]ailed to) (?:connect to|resolve host)|NETWORK_CONNECTION"
    r"|\b(?:429 Client|5\d\d Server) Error|Service Unavailable|Bad Gateway|Too Many Requests"
    r"|CAS service error|Transport endpoint is not connected|Host is down|upstream connect error"
    r"|AWS Error (?:SLOW_DOWN|SERVICE_UNAVAILABLE|THROTTLING|INTERNAL_FAILURE|REQUEST_TIMEOUT)"
    r"|\bcurl\b.*exit (?:status |code )?(?:[67]|18|28|35|5[256])\b|\bwget\b.*exit (?:status |code )?4\b"
)
_BUILD = (
    r"Error building extension|Unable to JIT load|Ninja is required to load"
    r"|unable to compile (?:CUDA|ROCm|cuda)|DeepSpeed ops were compiled and installed"
)
_BUILD_FILES = re.compile(r"/torch/utils/cpp_extension\.py$|/op_builder/")
# The first that matches any exception of the chain decides.
_PATTERNS = {
    Cause.GPU_MEMORY: r"(?:CUDA|HIP|XPU|NPU) (?:error: )?out of memory|Cuda failure.*out of memory"
    r"|CUBLAS_STATUS_ALLOC_FAILED",
    Cause.SHARED_MEMORY: r"insufficient shared memory|out of shared memory|</torch_\w+>"
    r"|unable to allocate shared memory",
    Cause.LOST_WORKER: r"DataLoader worker \(pid|BrokenProcessPool|TerminatedWorkerError"
    r"|subprocesses has abruptly died",
    Cause.HOST_MEMORY: r"\A[\w.]*MemoryError\b(?<!OutOfMemoryError)|DefaultCPUAllocator: "
    r"|Cannot allocate memory|std::bad_alloc|Killed signal terminated program",
    Cause.DISK_FULL: r"No space left on device|Disk quota exceeded",
    Cause.WRITE_FAILED: r"PytorchStreamWriter failed writing|inline_container.*unexpected pos",
    Cause.BUSY_GPU: r"busy or unavailable|cudaErrorDevicesUnavailable",
    Cause.LOST_GPU: r"fallen off the bus|GPU is lost|uncorrectable (?:ECC|NVLink) error"
    r"|unspecified launch failure|CUDA error: unknown error|CUDA unknown error|no CUDA-capable device"
    r"|No CUDA GPUs are available|found no CUDA devices",
    Cause.COLLECTIVE_TIMEOUT: r"Watchdog caught collective|Timed out waiting \d+ms for (?:send|recv)"
    r"|monitoredBarrier",
    Cause.BUSY_PORT: r"EADDRINUSE|[Aa]ddress already in use|another process is utilizing it",
    Cause.NETWORK: _NETWORK,
    Cause.BUILD_FAILED: _BUILD,
    Cause.WORKER_EXCEPTION: r"Caught \w+ in DataLoader worker",
}


def recognise(error: Error) -> tuple[Cause, Raised]:
    """Return an error's cause, and the exception in its chain that shows it."""
    if _is_echo(error.chain[0]):  # whatever was raised while it was handled follows from it too
        return Cause.LOST_PEER, error.chain[0]
    own = [raised for raised in error.chain if not _is_echo(raised)]
    for cause, pattern in _PATTERNS.items():
        for raised in own:
            if re.search(pattern, ".".join(filter(None, [raised.module, raised.text]))):
                return cause, raised
    if any(_BUILD_FILES.search(frame.path) for frame in own[-1].frames):
        return Cause.BUILD_FAILED, own[-1]
    return Cause.MISTAKE if _MISTAKE.search(own[-1].text) else Cause.EXCEPTION, own[-1]


def follows_anothers_build(raised: Raised) -> bool:
    """Whether a rank waited for another's build, and then found no library to load."""
    is_loading = any(frame.function == "_import_module_from_library" for frame in raised.frames)
    return is_loading and "No such file" in raised.lines[0]


def _is_echo(raised: Raised) -> bool:
    """Whether it only says that another rank has gone."""
    return bool(_ECHO.search(raised.text) and _DISTRIBUTED.search(raised.text))
