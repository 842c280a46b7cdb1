"""Real DeepSpeed ranks that stay up between tests: on gloo, or with DS_GUARD_TEST_DEVICE=cuda on NCCL."""

import contextlib
import gc
import multiprocessing
import os
import random
import socket
import sys
import time
import traceback
from multiprocessing.connection import wait

import pytest

from tests.support.cpu import prepare_deepspeed

DEVICE = os.environ.get("DS_GUARD_TEST_DEVICE", "cpu")
# Below the ports that the kernel gives to outgoing connections, and below torch's default of 29500.
_PORTS = range(20000, 29000)


def free_port():
    """A TCP port that no other test is given while this process lives, even if nothing listens on it yet."""
    for port in random.SystemRandom().sample(_PORTS, 100):
        with (
            contextlib.suppress(OSError),
            socket.socket(type=socket.SOCK_DGRAM) as reservation,
            socket.socket() as probe,
        ):
            # The UDP port of the same number is the lock between test processes, and is never closed.
            reservation.bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            reservation.detach()
            return port
    raise OSError(f"found no free port in {_PORTS}")


def _process_context(accelerator):
    """CPU ranks are forked from a server that has done the slow imports. CUDA does not survive a fork."""
    if accelerator != "cpu":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.ranks", "tests.support.preload"])
    return context


def _forget_the_fork_server(environment):
    """Like a new process, a rank gets its caller's environment and random seeds of its own."""
    os.environ.clear()
    os.environ.update(environment)
    if torch := sys.modules.get("torch"):
        torch.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _share_gpus(rank, size):
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk over loopback."""
    import torch

    if size > (count := torch.cuda.device_count()):
        os.environ.update(
            LOCAL_RANK=str(rank % count),
            NCCL_HOSTID=f"rank-{rank}",
            NCCL_SOCKET_IFNAME="lo",
            NCCL_IB_DISABLE="1",
        )


def _serve(pipe, rank, size, port, accelerator, quiet, environment):
    _forget_the_fork_server(environment)
    for descriptor in (1, 2) if quiet else ():
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        OMP_NUM_THREADS="1",
        DS_ACCELERATOR=accelerator,
    )
    if accelerator == "cuda":
        _share_gpus(rank, size)
    deepspeed = prepare_deepspeed()
    deepspeed.init_distributed("gloo" if accelerator == "cpu" else "nccl", verbose=False)
    with contextlib.suppress(EOFError):
        while True:
            function, args, kwargs = pipe.recv()
            # DeepSpeed collects garbage in every initialize, which is slow with all of torch in view.
            gc.collect()
            gc.freeze()
            # One engine's autocast would otherwise give every later engine a loss scaler.
            autocast = sys.modules.get("deepspeed.runtime.torch_autocast")
            if hasattr(autocast, "TORCH_AUTOCAST_INITIALIZED"):
                autocast.TORCH_AUTOCAST_INITIALIZED, autocast.TORCH_AUTOCAST_DTYPE = False, None
            try:
                pipe.send(("returned", function(*args, **kwargs)))
            except pytest.skip.Exception as skip:
                pipe.send(("skipped", str(skip)))
            except BaseException:
                pipe.send(("raised", traceback.format_exc()))


class Ranks:
    """`run(function, ...)` calls a module-level function on every rank and returns the results by rank.

    An exception or a hang on any rank fails the test, and the next call gets fresh ranks.
    """

    def __init__(self, size, accelerator=DEVICE, quiet=False):
        self.size = size
        self.accelerator = accelerator
        self.quiet = quiet
        self._workers = []

    def run(self, function, *args, timeout=120, **kwargs):
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((function, args, kwargs))
        try:
            answers = self._collect(time.monotonic() + timeout)
        except BaseException:
            self.close()
            raise
        for outcome, value in answers:
            if outcome == "skipped":
                pytest.skip(value)
        return [value for _, value in answers]

    def close(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []

    def _start(self):
        context = _process_context(self.accelerator)
        port = free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, self.size, port, self.accelerator, self.quiet, dict(os.environ))
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def _collect(self, deadline):
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        answers = {}
        while waiting:
            ready = wait(list(waiting), timeout=max(0, deadline - time.monotonic()))
            if not ready:
                pytest.fail(f"ranks {sorted(waiting.values())} hang", pytrace=False)
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    answers[rank] = pipe.recv()
                except EOFError:
                    pytest.fail(f"rank {rank} died", pytrace=False)
                if answers[rank][0] == "raised":
                    pytest.fail(f"rank {rank}:\n{answers[rank][1]}", pytrace=False)
        return [answers[rank] for rank in range(self.size)]
