"""The state of every random generator that a forward pass may draw from."""

from __future__ import annotations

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


def capture_randomness(device: torch.device) -> RandomState:
    state: RandomState = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    if numpy_random := sys.modules.get("numpy.random"):
        state["numpy"] = numpy_random.get_state()
    if tracker := _model_parallel_tracker():
        state["model_parallel"] = tracker.get_states()
    return state


def restore_randomness(state: RandomState, device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)
    if "numpy" in state and (numpy_random := sys.modules.get("numpy.random")):
        numpy_random.set_state(state["numpy"])
    if "model_parallel" in state and (tracker := _model_parallel_tracker()):
        tracker.set_states(dict(state["model_parallel"]))


@contextmanager
def randomness_kept(device: torch.device) -> Iterator[None]:
    before = capture_randomness(device)
    try:
        yield
    finally:
        restore_randomness(before, device)
