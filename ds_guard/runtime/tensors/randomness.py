"""The state of every random generator that a forward pass may draw from."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

RandomState = dict[str, Any]


def _model_parallel_tracker() -> Any:
    checkpointing = getattr(sys.modules.get("deepspeed"), "checkpointing", None)
    return checkpointing and checkpointing.get_cuda_rng_tracker()


def capture_host_randomness() -> RandomState:
    """Of Python and NumPy, which are slow to copy and which few models draw from."""
    state: RandomState = {"python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        state["numpy"] = numpy_random.get_state()
    return state


def host_randomness_moved(before: RandomState) -> bool:
    now = capture_host_randomness()
    if now["python"] != before["python"] or ("numpy" in now) != ("numpy" in before):
        return True
    return "numpy" in now and pickle.dumps(now["numpy"]) != pickle.dumps(before["numpy"])


def without_host_randomness(state: RandomState) -> RandomState:
    return {name: value for name, value in state.items() if name not in ("python", "numpy")}


def capture_randomness(device: torch.device, with_host: bool = True) -> RandomState:
    state = capture_host_randomness() if with_host else {}
    state["torch"] = torch.get_rng_state()
    if device.type != "cpu":
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    if tracker := _model_parallel_tracker():
        state["model_parallel"] = tracker.get_states()
    return state


def restore_randomness(state: RandomState, device: torch.device) -> None:
    if "python" in state:
        random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)
    if "numpy" in state and (numpy_random := sys.modules.get("numpy.random")):
        numpy_random.set_state(state["numpy"])
    if "model_parallel" in state and (tracker := _model_parallel_tracker()):
        tracker.set_states(dict(state["model_parallel"]))


@contextmanager
def randomness_kept(device: torch.device, with_host: bool) -> Iterator[None]:
    before = capture_randomness(device, with_host)
    try:
        yield
    finally:
        restore_randomness(before, device)
