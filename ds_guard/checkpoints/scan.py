"""Decides whether a checkpoint is complete, of one save, and finite."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ds_guard.checkpoints.allowances import GUARD_STATE_FILE
from ds_guard.checkpoints.diverged import DIVERGED_FILE, is_marked_diverged
from ds_guard.checkpoints.experts import missing_expert_files
from ds_guard.checkpoints.floats import FORMATS
from ds_guard.checkpoints.intended import IntendedValues
from ds_guard.checkpoints.layout import TRAINER_STATE, Checkpoint, read_json
from ds_guard.checkpoints.naming import NamedTensor, Namer
from ds_guard.checkpoints.offload import offload_problems
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.shards import Shard, TruncatedError, open_shard
from ds_guard.checkpoints.tears import find_tear

Progress = Callable[[Path, int], None]
"""Called with the file being read and the number of bytes read since the last call."""

NODE_LOCAL = "storage is node-local"
# No checkpoint has a use for these. The list warns of the obvious; it does not make torch.load safe.
_RUNS_CODE = re.compile(
    r"(os|posix|nt|subprocess|commands|shutil|socket|runpy|pty|importlib|webbrowser)\..*"
    r"|(builtins|__builtin__|_?io)\.(eval|exec|execfile|compile|open|__import__)"
)


def scan(checkpoint: Checkpoint, progress: Progress = lambda _file, _bytes: None) -> Iterator[Problem]:
    """Yield what rules a resume out, that which costs least to find first, and then the lesser problems."""
    doubts = []
    for problem in _find_problems(checkpoint, progress):
        if problem.is_damage:
            yield problem
        else:
            doubts.append(problem)
    yield from (Problem(kind="missing", file=name) for name in checkpoint.missing_random_states())
    yield from doubts


def _find_problems(checkpoint: Checkpoint, progress: Progress) -> Iterator[Problem]:
    for name in dict.fromkeys([*checkpoint.missing_files(), *missing_expert_files(checkpoint)]):
        yield Problem(kind="missing", file=name)
    if is_marked_diverged(checkpoint.path):
        yield Problem(kind="diverged", file=DIVERGED_FILE)
    trainer_state = checkpoint.path / TRAINER_STATE
    if trainer_state.exists() and read_json(trainer_state) is None:
        yield Problem(kind="truncated", file=TRAINER_STATE, message="it is not complete JSON")
    yield from offload_problems(checkpoint)
    if tear := find_tear(checkpoint, lambda path: progress(path, 0)):
        yield tear
    # This doubt comes last, since the ranks together can settle it.
    if elsewhere := checkpoint.states_on_other_nodes():
        message = f"{NODE_LOCAL}, and {len(elsewhere)} of the tag's files are not on this node"
        yield Problem(kind="unverified", file=elsewhere[0], message=message)
    elif checkpoint.may_have_copies_elsewhere:
        message = f"{NODE_LOCAL}, and any other node has its own copy"
        yield Problem(kind="unverified", file=checkpoint.name_of(checkpoint.files[0]), message=message)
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
