"""Decides whether a checkpoint is complete, of one save, and finite."""

from __future__ import annotations

from collections.abc import Generator, Iterator

from ds_guard.checkpoints.contents import Progress, content_problems
from ds_guard.checkpoints.experts import missing_expert_files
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


def _find_problems(checkpoint: Checkpoint, progress: Progress, reads_contents: bool) -> Iterator[Problem]:
    for name in dict.fromkeys([*checkpoint.missing_files(), *missing_expert_files(checkpoint)]):
        yield Problem(kind="missing", file=name)
    if is_marked_diverged(checkpoint):
        yield Problem(kind="diverged", file=DIVERGED_FILE)
    trainer_state = checkpoint.path / TRAINER_STATE
    if trainer_state.exists() and read_json(trainer_state) is None:
        yield Problem(kind="truncated", file=TRAINER_STATE, message="it is not complete JSON")
    yield from offload_problems(checkpoint)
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
