"""Two ranks without ds_guard, of which rank 1 suffers the crash that `sys.argv` names for this attempt."""

import argparse
import contextlib
import datetime
import os
import signal
import socket
import sys
import time

RANK = int(os.environ["RANK"])
CUDA_OUT_OF_MEMORY = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 79.15 GiB of which "
    "1.06 GiB is free. Including non-PyTorch memory, this process has 78.08 GiB memory in use. Of the "
    "allocated memory 75.41 GiB is allocated by PyTorch, and 1.21 GiB is reserved by PyTorch but unallocated."
)


def join(timeout=600):
    """Rank 0 then waits in a collective, and fails when rank 1 does."""
    import torch

    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    if RANK == 0:
        torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=timeout))
        torch.distributed.barrier()
    return torch


def wait_to_be_ended():
    if RANK == 0:
        time.sleep(600)


def exception():
    join()
    return {}["labels"]


def kill():
    join()
    os.kill(os.getpid(), signal.SIGKILL)


def gpu_memory():
    torch = join()

    def run_out(gradient):
        raise torch.OutOfMemoryError(CUDA_OUT_OF_MEMORY)

    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(run_out)
    weight.sum().backward()


def host_memory():
    wait_to_be_ended()
    bytearray(2**60)


def full_disk():
    wait_to_be_ended()

    def save_checkpoint():
        with open("/dev/full", "wb", buffering=0) as file:
            file.write(b"weights")

    save_checkpoint()


def timeout():
    join(timeout=0.2)
    time.sleep(600)


def lost_gpu():
    wait_to_be_ended()
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered\nCompile with `TORCH_USE_CUDA_DSA`")


def busy_gpu():
    wait_to_be_ended()
    raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")


def dead_worker():
    torch = join()
    rows = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: os.kill(os.getpid(), signal.SIGKILL)
    )
    list(rows)


def busy_port():
    wait_to_be_ended()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        socket.create_server(taken.getsockname())


def network():
    wait_to_be_ended()
    with contextlib.closing(socket.socket()) as deaf:
        deaf.bind(("127.0.0.1", 0))
        socket.create_connection(deaf.getsockname())


def wrong_argument():
    wait_to_be_ended()
    argparse.ArgumentParser(prog="train.py").parse_args(["--lr"])


def wrong_type():
    len(RANK)


def kill_launcher():
    wait_to_be_ended()
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


def missing_module():
    wait_to_be_ended()
    import flash_atn  # noqa: F401


if __name__ == "__main__":
    crashes = [word for word in sys.argv[1:] if not word.startswith("--")]
    globals()[crashes[int(os.environ["DS_GUARD_ATTEMPT"])]]()
