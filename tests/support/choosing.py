"""Chooses and repairs in a directory as if all its checkpoints were one training's."""

from ds_guard.checkpoints.layout import find_checkpoints
from ds_guard.checkpoints.lineage import Lineage, Lineages
from ds_guard.checkpoints.resume import candidates_in, choose
from ds_guard.checkpoints.samples import fingerprint
from ds_guard.checkpoints.verdicts import Verdicts
from ds_guard.ops.supervisor import resume_point


def choose_in(directory, verdicts=None):
    lineages = Lineages()
    lineage = lineages.add(Lineage(adopted=list(map(fingerprint, find_checkpoints(directory)))))
    return choose(candidates_in(directory, lineages, lineage), (verdicts or Verdicts(None)).first_problem)


def repair(directory, move_folders, say=print):
    own = {checkpoint.path for checkpoint in find_checkpoints(directory)}
    resume_point.repair(directory, choose_in(directory), own, set(), move_folders, say)
