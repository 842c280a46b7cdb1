"""Picks the checkpoint that a Trainer resumes from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ds_guard.checkpoints.layout import TRAINER_FOLDER, Checkpoint, find_checkpoints
from ds_guard.checkpoints.lineage import Lineage, Lineages, real_path
from ds_guard.checkpoints.records import is_marked_diverged
from ds_guard.checkpoints.resume import Candidate, candidates_in, choose, with_partners
from ds_guard.checkpoints.set_aside import keep, original_name
from ds_guard.checkpoints.verdicts import Verdicts
from ds_guard.events.redaction import redact
from ds_guard.runtime.saves.identity import Identity
from ds_guard.runtime.saves.traits import digest, model_traits, outline
from ds_guard.runtime.supervision.resume import log_choice

# They differ between launches of one training, or are no part of what it learns.
_INCIDENTAL = ("_dir", "_name", "_rank", "_token", "_path", "hub_model_id", "resume_from_checkpoint")


def trainer_traits(trainer: Any) -> dict[str, str]:
    """Describe what a call of `train` is about to do."""
    arguments = {
        name: value
        for name, value in vars(trainer.args).items()
        if isinstance(value, int | float | str)
        and not name.startswith("_")
        and not name.endswith(_INCIDENTAL)
    }
    source = getattr(getattr(trainer.model, "config", None), "name_or_path", "")
    settings = [type(trainer).__name__, outline(source), [outline(one) for one in redact(arguments).items()]]
    traits = {"settings": digest(settings), "data": digest(outline(trainer.train_dataset))}
    return traits | model_traits(trainer.model)


def restore_kept(identity: Identity) -> None:
    """Give a training's kept checkpoints their names back, under which Trainer knows the best of them."""
    for checkpoint in identity.lineages.checkpoints_of(identity.lineage):
        place = checkpoint.path.with_name(original_name(checkpoint.path))
        if place.exists() and identity.lineages.owner_of(Checkpoint(place)) not in (None, identity.lineage):
            keep(place)
        if not place.exists():
            checkpoint.path.rename(place)


def own_checkpoint(identity: Identity, verdicts: Verdicts) -> str | None:
    """Return the training's furthest usable checkpoint, in whichever folder an earlier attempt saved it."""
    lineages, lineage = identity.lineages, identity.lineage
    own = [Candidate(one) for one in lineages.checkpoints_of(lineage) if one.state_dir != one.path]
    choice = choose(own, with_partners(verdicts.first_problem, lineages, lineage))
    log_choice(choice)
    return str(choice.checkpoint.path) if choice.checkpoint else None


def asked_checkpoint(
    asked: Any, output_dir: Path, verdicts: Verdicts, lineages: Lineages, lineage: Lineage | None = None
) -> Any:
    """Return what to pass as `resume_from_checkpoint`. Only a request for "the last one" is changed."""
    directory = real_path(output_dir)
    folders = [folder for folder in directory.glob("*") if TRAINER_FOLDER.fullmatch(folder.name)]
    last = max(folders, key=lambda folder: int(folder.name.rpartition("-")[2]), default=None)
    if asked is not True and real_path(Path(asked).parent) / Path(asked).name != last:
        return asked
    if last is None:
        return None  # the first attempt of a script that always asks to resume
    candidates = candidates_in(directory, lineages, lineage)
    choice = choose((one for one in candidates if one.checkpoint.path in folders), verdicts.first_problem)
    if choice.checkpoint and not choice.checkpoint.is_trainer_folder:
        return asked
    # Its own have been reported already.
    log_choice(choice._replace(rejected=[one for one in choice.rejected if not lineages.owner_of(one[0])]))
    return str(choice.checkpoint.path) if choice.checkpoint else None


def past_diverged_checkpoints(
    output_dir: Path, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments for `train` in a run that someone has started again by hand."""
    asked = args[0] if args else kwargs.get("resume_from_checkpoint")
    if not asked or not any(map(is_marked_diverged, find_checkpoints(output_dir))):
        return args, kwargs
    chosen = asked_checkpoint(asked, output_dir, Verdicts(None), Lineages())
    return ((chosen, *args[1:]), kwargs) if args else (args, kwargs | {"resume_from_checkpoint": chosen})
