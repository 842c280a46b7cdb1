"""Reads every value in a checkpoint's files, and finds those that are damaged or non-finite."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ds_guard.checkpoints.allowances import GUARD_STATE_FILE
from ds_guard.checkpoints.floats import FORMATS
from ds_guard.checkpoints.intended import IntendedValues
from ds_guard.checkpoints.layout import Checkpoint, read_json
from ds_guard.checkpoints.naming import NamedTensor, Namer
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.shards import Shard, TruncatedError, open_shard

Progress = Callable[[Path, int], None]
"""Called with the file being read and the number of bytes read since the last call."""

# No checkpoint has a use for these. The list warns of the obvious; it does not make torch.load safe.
_RUNS_CODE = re.compile(
    r"(os|posix|nt|subprocess|commands|shutil|socket|runpy|pty|importlib|webbrowser)\..*"
    r"|(builtins|__builtin__|_?io)\.(eval|exec|execfile|compile|open|__import__)"
)


def content_problems(checkpoint: Checkpoint, progress: Progress) -> Iterator[Problem]:
    namer = Namer(checkpoint.description.data_parallel)
    intended = IntendedValues(read_json(checkpoint.path / GUARD_STATE_FILE))
    for path in checkpoint.files:
        name = checkpoint.name_of(path)
        progress(path, 0)
        try:
            with open_shard(path) as shard:
                yield from _scan_shard(shard, path, name, namer, intended, progress)
        except TruncatedError:
            yield Problem(kind="truncated", file=name, message=f"it ends after {path.stat().st_size} bytes")
        except OSError as error:
            yield Problem(kind="unreadable", file=name, message=error.strerror or str(error))
        except Exception as error:  # a damaged pickle can raise nearly anything
            if _is_known(path):
                reason = str(error) if type(error) is ValueError else "its structure is damaged"
                yield Problem(kind="corrupt", file=name, message=reason)


def _is_known(path: Path) -> bool:
    """People keep files of their own beside the shards, in formats of their own."""
    return bool(re.search("_states|model|adapter|optimizer|scheduler|rng_state|^fp32|^exp_avg", path.name))


def _scan_shard(
    shard: Shard, path: Path, name: str, namer: Namer, intended: IntendedValues, progress: Progress
) -> Iterator[Problem]:
    if dangerous := sorted(filter(_RUNS_CODE.fullmatch, shard.names)):
        yield Problem(kind="unsafe", file=name, message=f"loading it would call {', '.join(dangerous)}")
    tensors = [named for named in namer.tensors(path.name, shard.root) if named.tensor.dtype in FORMATS]
    intended.learn(path.name, shard.root)
    dtypes = {named.tensor.storage: named.tensor.dtype for named in tensors}
    sweeps = {
        storage: shard.sweep(storage, dtypes.get(storage, ""), lambda size: progress(path, size))
        for storage in shard.storages.values()
    }
    if not all(intact for intact, _ in sweeps.values()):
        yield Problem(kind="corrupt", file=name, message="its data does not match its checksum")
    for named in tensors:
        _, finite = sweeps[named.tensor.storage]
        if not finite:
            pieces = named.pieces()
            problems = _problems(shard, name, pieces, intended)
            is_fully_named = named.rest_is_padding and len(pieces) == len(named.fragments)
            is_fully_named |= any(map(intended.allowed_in, pieces))
            yield from problems if problems or is_fully_named else _problems(shard, name, [named], intended)


def _problems(shard: Shard, file: str, tensors: list[NamedTensor], intended: IntendedValues) -> list[Problem]:
    problems = []
    for named in tensors:
        nan, inf = shard.count(named.tensor)
        allowed = intended.allowed_in(named)
        if (nan and allowed != "nan") or (inf and allowed is None):
            problems.append(
                Problem(
                    kind="non-finite",
                    file=file,
                    tensor=named.name,
                    role=named.role,
                    nan=nan,
                    inf=inf,
                    numel=named.tensor.numel,
                )
            )
    return problems
