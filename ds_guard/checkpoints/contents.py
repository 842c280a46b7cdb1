"""Reads every value in a checkpoint's files, and finds those that are damaged or non-finite."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from ds_guard.checkpoints.allowances import GUARD_STATE_FILE
from ds_guard.checkpoints.floats import FORMATS
from ds_guard.checkpoints.intended import IntendedValues
from ds_guard.checkpoints.layout import Checkpoint, read_json
from ds_guard.checkpoints.naming import NamedTensor, Namer, named_weights
from ds_guard.checkpoints.pickles import Storage
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.readers import Readers
from ds_guard.checkpoints.shards import Shard, TruncatedError, open_shard

Progress = Callable[[Path, int], None]
"""Called in the caller's thread, with the file being read and the number of new bytes read. It may raise."""

# No checkpoint has a use for these. The list warns of the obvious; it does not make torch.load safe.
_RUNS_CODE = re.compile(
    r"(os|posix|nt|subprocess|commands|shutil|socket|runpy|pty|importlib|webbrowser)\..*"
    r"|(builtins|__builtin__|_?io)\.(eval|exec|execfile|compile|open|__import__)"
)
_FRAMEWORK_FILE = re.compile("_states|model|adapter|optimizer|scheduler|rng_state|^fp32|^exp_avg")


def content_problems(checkpoint: Checkpoint, progress: Progress) -> Iterator[Problem]:
    """Yield each file's problems in order, reading on all cores.

    The workers end with the iterator: when it is used up, raises, is closed or is dropped.
    """
    namer = Namer(checkpoint.description.data_parallel)
    intended = IntendedValues(read_json(checkpoint.path / GUARD_STATE_FILE))
    with closing(Readers()) as readers:
        yield from _Scanner(checkpoint.path, namer, intended, readers, progress).problems(checkpoint.files)


def weights_problems(
    root: Path, files: Sequence[Path], intended: IntendedValues, progress: Progress
) -> Iterator[Problem]:
    """Yield the problems of files that each hold a state dict, whatever their names."""
    with closing(Readers()) as readers:
        yield from _Scanner(root, None, intended, readers, progress).problems(files)


class _ProgressError(Exception):
    """Carries an error of `progress` past the handlers that would blame it on the file."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Scanner:
    """Scans the files under `root`. Without a namer, each of them holds a plain state dict."""

    def __init__(
        self, root: Path, namer: Namer | None, intended: IntendedValues, readers: Readers, progress: Progress
    ) -> None:
        self._root = root
        self._readers = readers
        self._progress = progress
        self._namer = namer
        self._intended = intended

    def problems(self, files: Sequence[Path]) -> Iterator[Problem]:
        """Yield each file's problems. Model files must come first, since they name the tensors."""
        for path in files:
            self._progress(path, 0)
            yield from self._file_problems(path)

    def _file_problems(self, path: Path) -> Iterator[Problem]:
        name = os.path.relpath(path, self._root)
        try:
            with open_shard(path) as shard:
                yield from self._shard_problems(shard, name)
        except _ProgressError as carrier:
            raise carrier.error from None
        except TruncatedError:
            yield Problem(kind="truncated", file=name, message=f"it ends after {path.stat().st_size} bytes")
        except OSError as error:
            yield Problem(kind="unreadable", file=name, message=error.strerror or str(error))
        except Exception as error:  # a damaged pickle can raise nearly anything
            # People keep files of their own beside the shards, in formats of their own.
            if self._namer is None or _FRAMEWORK_FILE.search(path.name):
                reason = str(error) if type(error) is ValueError else "its structure is damaged"
                yield Problem(kind="corrupt", file=name, message=reason)

    def _shard_problems(self, shard: Shard, name: str) -> Iterator[Problem]:
        if dangerous := sorted(filter(_RUNS_CODE.fullmatch, shard.names)):
            yield Problem(kind="unsafe", file=name, message=f"loading it would call {', '.join(dangerous)}")
        found = self._namer.tensors(shard.path.name, shard.root) if self._namer else named_weights(shard.root)
        tensors = [one for one in found if one.tensor.dtype in FORMATS]
        self._intended.learn(shard.path.name, shard.root)
        is_intact, non_finite = self._sweep(shard, tensors)
        if not is_intact:
            yield Problem(kind="corrupt", file=name, message="its data does not match its checksum")
        for named in tensors:
            if named.tensor.storage in non_finite:
                pieces = named.pieces()
                problems = self._count(shard, name, pieces)
                is_fully_named = named.rest_is_padding and len(pieces) == len(named.fragments)
                is_fully_named |= any(map(self._intended.allowed_in, pieces))
                yield from problems if problems or is_fully_named else self._count(shard, name, [named])

    def _sweep(self, shard: Shard, tensors: list[NamedTensor]) -> tuple[bool, set[Storage]]:
        """Read each storage once. Return whether all checksums match, and the storages with NaN or inf."""
        storages = list(shard.storages.values())
        dtypes = {named.tensor.storage: named.tensor.dtype for named in tensors}
        stretches = (shard.stretch_of(one, owner, dtypes.get(one, "")) for owner, one in enumerate(storages))
        differences = [shard.checksum_of(storage) for storage in storages]
        non_finite = set()
        for tally in self._readers.read(shard.file, stretches):
            differences[tally.owner] ^= tally.checksum
            if tally.nan or tally.inf:
                non_finite.add(storages[tally.owner])
            self._report_progress(shard, tally.nbytes)
        return not any(differences), non_finite

    def _count(self, shard: Shard, name: str, tensors: list[NamedTensor]) -> list[Problem]:
        """Read these tensors again, and return a problem for each that holds a value which it must not."""
        stretches = (
            stretch for owner, one in enumerate(tensors) for stretch in shard.stretches_of(one.tensor, owner)
        )
        nans, infs = [0] * len(tensors), [0] * len(tensors)
        for tally in self._readers.read(shard.file, stretches):
            nans[tally.owner] += tally.nan
            infs[tally.owner] += tally.inf
            self._report_progress(shard, 0)
        problems = []
        for named, nan, inf in zip(tensors, nans, infs, strict=True):
            allowed = self._intended.allowed_in(named)
            if (nan and allowed != "nan") or (inf and allowed is None):
                problems.append(
                    Problem(
                        kind="non-finite",
                        file=name,
                        tensor=named.name,
                        role=named.role,
                        nan=nan,
                        inf=inf,
                        numel=named.tensor.numel,
                    )
                )
        return problems

    def _report_progress(self, shard: Shard, nbytes: int) -> None:
        try:
            self._progress(shard.path, nbytes)
        except Exception as error:
            raise _ProgressError(error) from error
