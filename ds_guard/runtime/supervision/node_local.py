"""Picks one tag for all nodes, where each sees only its own files and only the first has a `latest`."""

from __future__ import annotations

from pathlib import Path

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.resume import Candidate, Check, Choice, choose
from ds_guard.checkpoints.scan import NODE_LOCAL
from ds_guard.runtime.collectives import RankGroup, own_rank


def choose_together(
    directory: Path, candidates: list[Candidate], own_check: Check, ranks: RankGroup
) -> Choice:
    """Choose among the leader's candidates, of which every rank checks its part. All ranks must call it."""
    verdicts: list[tuple[Checkpoint, Problem | None]] = []

    def check(tag: str) -> Problem | None:
        checkpoint = Checkpoint(directory / tag)
        problem = _joint_problem(checkpoint, own_check, ranks)
        verdicts.append((checkpoint, problem))
        return problem

    def propose(checkpoint: Checkpoint) -> Problem | None:
        return check(ranks.share_from([ranks.leader], str(checkpoint.path.relative_to(directory)))[0])

    has_chosen = False
    if own_rank() == ranks.leader:
        try:
            has_chosen = choose(candidates, propose).checkpoint is not None
        finally:
            ranks.share_from([ranks.leader], None)
    else:
        while (tag := ranks.share_from([ranks.leader], None)[0]) is not None:
            check(tag)
    chosen, doubt = verdicts.pop() if ranks.ranks_where(has_chosen) else (None, None)
    return Choice(chosen, [(checkpoint, problem) for checkpoint, problem in verdicts if problem], doubt)


def _joint_problem(checkpoint: Checkpoint, check: Check, ranks: RankGroup) -> Problem | None:
    problem, elsewhere = check(checkpoint), checkpoint.states_on_other_nodes()
    present = [file.name for file in checkpoint.files]
    views = ranks.gather_objects((problem, checkpoint.description.step, present)).values()
    problems = [one for one, _, _ in views if one]
    if damage := [one for one in problems if one.is_damage]:
        return damage[0]
    somewhere = {name for _, _, names in views for name in names}
    # Each node writes one model file, so those of its other model-parallel ranks are nowhere.
    absent = [name for name in elsewhere if name not in somewhere and not name.startswith("mp_rank_")]
    (absent,) = ranks.share_from([ranks.leader], absent)
    if absent:
        return Problem(kind="missing", file=absent[0], message="no node has it")
    steps = sorted({step for _, step, _ in views if step is not None})
    if len(steps) > 1:
        file = next(names[0] for _, step, names in views if step == steps[0])
        return Problem(kind="torn", file=file, message=f"it is of step {steps[0]}, and others of {steps[-1]}")
    # What one node could not see, another has now checked.
    return next((one for one in problems if not one.message.startswith(NODE_LOCAL)), None)
