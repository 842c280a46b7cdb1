"""What a rank's Python stack says. It is text, oldest call first, from `traceback` or from faulthandler."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

_FRAME = re.compile(r'^  File "(.*)", line (\d+),? in (.*)$', re.MULTILINE)
_COLLECTIVES = re.compile(r"torch/distributed/(?:distributed_c10d|c10d_logger)|deepspeed/comm/")
_LIBRARIES = re.compile(r"/(?:torch|deepspeed)/|/ds_guard/(?:runtime|integrations)/")
_PYTHON = re.compile(r"/lib(?:64)?/python[\d.]+/(?!site-packages|dist-packages)|^<frozen")
_ENGINE = re.compile(r"/deepspeed/runtime/(?:pipe/)?engine|/torch/autograd/")
_TRAINING = re.compile(r"/deepspeed/|/torch/(?:autograd|distributed|utils/data)/")
# Compiled code also runs through these packages, so only the files that do the compiling count.
_SLOW_FILES = re.compile(
    r"torch/(?:_dynamo/convert_frame|_inductor/(?:compile_fx|async_compile)|utils/cpp_extension|serialization)"
    r"|triton/(?:compiler/|testing)|_inductor/runtime/benchmarking|/op_builder/|/safetensors/"
)
_SLOW_FUNCTIONS = re.compile(
    r"_*(?:run_|do_)?(?:save|upload|evaluate|evaluation|eval|validation|compile_model)(?:_|$)"
    r"|(?:validate|predict|generate|push_to_hub|load_checkpoint)$"
)


class Frame(NamedTuple):
    path: str
    line: str
    function: str


def frames_of(stack: str | None) -> list[Frame]:
    return [Frame(*fields) for fields in _FRAME.findall(stack or "")]


def format_stack(frames: Iterable[Frame]) -> str:
    return "".join(f'  File "{path}", line {line} in {function}\n' for path, line, function in frames)


def stack_of(thread: int, dump: str) -> str:
    """Return one thread's part of faulthandler's dump."""
    frames = re.search(rf"[Tt]hread 0x0*{thread:x} .*\n((?:  .*\n)*)", dump)
    return "".join(f"{line}\n" for line in reversed(frames.group(1).split("\n")[:-1])) if frames else ""


def collective_in(stack: str | None) -> str | None:
    """Return the collective that the rank stands in, where its backend blocks."""
    frames = frames_of(stack)
    return frames[-1].function if frames and _COLLECTIVES.search(frames[-1].path) else None


def ends_in_own_code(stack: str | None) -> bool:
    return any(not _LIBRARIES.search(frame.path) for frame in frames_of(stack)[-1:])


def place_of(stack: str | None) -> str:
    """Name the innermost frame outside torch, DeepSpeed, the guard and Python: " (in load, train.py:12)"."""
    for path, line, function in reversed(frames_of(stack)):
        if _is_own(path):
            return f" (in {function}, {path.rpartition('/')[2]}:{line})"
    return ""


def outline_of(stack: str) -> str:
    """Return only the script's own frames, and the innermost."""
    entries = re.split(r'(?m)^(?=  File ")', stack)
    kept = [entry for entry in entries[:-1] if any(_is_own(frame.path) for frame in frames_of(entry))]
    return "".join([*kept, entries[-1]])


def shows_engine(stack: str | None) -> bool:
    """Whether it is inside a forward pass, a backward pass or a step."""
    return any(_ENGINE.search(frame.path) for frame in frames_of(stack))


def shows_training(stack: str | None) -> bool:
    """Whether it is inside the engine, a backward pass, a collective or a data loader."""
    return any(_TRAINING.search(frame.path) for frame in frames_of(stack))


def shows_slow_work(stack: str | None) -> bool:
    """Whether it is compiling, or saving or evaluating in a way that the engine may not hear of."""
    frames = frames_of(stack)
    return any(_SLOW_FILES.search(one.path) or _SLOW_FUNCTIONS.match(one.function) for one in frames)


def _is_own(path: str) -> bool:
    return not (_PYTHON.search(path) or _LIBRARIES.search(path))
