"""Decides whether a checkpoint is complete, of one save, and finite."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from pathlib import Path

from ds_guard.checkpoints.contents import Progress, content_problems
from ds_guard.checkpoints.experts import missing_expert_files
from ds_guard.checkpoints.export_scan import ExportScan
from ds_guard.checkpoints.exports import Export, exports_in, exports_under
from ds_guard.checkpoints.layout import TRAINER_STATE, Checkpoint, read_json
from ds_guard.checkpoints.offload import offload_problems
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.records import DIVERGED_FILE, is_marked_diverged
from ds_guard.checkpoints.tears import find_tear

NODE_LOCAL = "storage is node-local"


def scan(
    checkpoint: Checkpoint, progress: Progress = lambda _file, _bytes: None, reads_contents: bool = True
) -> Generator[Problem, None, None]:
    """Yield what rules a resume out, that which costs least to find first, and then the lesser problems.

    Without `reads_contents`, the files are neither compared with each other nor read through.
    """
    doubts = []
    for problem in _find_problems(checkpoint, progress, reads_contents):
        if problem.is_damage:
            yield problem
        else:
            doubts.append(problem)
    yield from (Problem(kind="missing", file=name) for name in checkpoint.missing_random_states())
    yield from doubts


def scan_export(export: Export, root: Path, progress: Progress) -> Iterator[Problem]:
    """Yield all problems of an export, with its files named relative to `root`."""
    judge = ExportScan(export, root)
    yield from judge.file_problems()
    yield from judge.tensor_problems()
    yield from judge.value_problems(progress)


def scan_exports_of(checkpoint: Checkpoint, progress: Progress) -> Iterator[Problem]:
    """Yield the problems of the exports inside a checkpoint. No value is read that `scan` reads."""
    for export in exports_under(checkpoint.path):
        judge = ExportScan(export, checkpoint.path)
        yield from judge.file_problems()
        yield from judge.tensor_problems()
        if not set(export.files).issubset(checkpoint.files):
            yield from judge.value_problems(progress)


def _find_problems(checkpoint: Checkpoint, progress: Progress, reads_contents: bool) -> Iterator[Problem]:
    for name in dict.fromkeys([*checkpoint.missing_files(), *missing_expert_files(checkpoint)]):
        yield Problem(kind="missing", file=name)
    if is_marked_diverged(checkpoint):
        yield Problem(kind="diverged", file=DIVERGED_FILE)
    trainer_state = checkpoint.path / TRAINER_STATE
    if trainer_state.exists() and read_json(trainer_state) is None:
        yield Problem(kind="truncated", file=TRAINER_STATE, message="it is not complete JSON")
    yield from offload_problems(checkpoint)
    if checkpoint.state_dir is None:  # a resume then takes the weights from the export
        for export in exports_in(checkpoint.path):
            problems = ExportScan(export, checkpoint.path).tensor_problems()
            yield from (problem for problem in problems if problem.is_damage)
    if reads_contents and (tear := find_tear(checkpoint, lambda path: progress(path, 0))):
        yield tear
    # This doubt comes last, since the ranks together can settle it.
    if elsewhere := checkpoint.states_on_other_nodes():
        message = f"{NODE_LOCAL}, and {len(elsewhere)} of the tag's files are not on this node"
        yield Problem(kind="unverified", file=elsewhere[0], message=message)
    elif checkpoint.may_have_copies_elsewhere:
        message = f"{NODE_LOCAL}, and any other node has its own copy"
        yield Problem(kind="unverified", file=checkpoint.name_of(checkpoint.files[0]), message=message)
    if reads_contents:
        yield from content_problems(checkpoint, progress)
