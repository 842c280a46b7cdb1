"""`ds-guard replay`. Exits 0 when the fault is found again, and 1 when the batch runs clean."""

from __future__ import annotations

import argparse
import linecache
from pathlib import Path
from typing import TYPE_CHECKING

from ds_guard.errors import UsageError, needs_extra
from ds_guard.escaping import printable
from ds_guard.events.incident import Origin

if TYPE_CHECKING:
    from ds_guard.runtime.diagnosis.offline import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a replay file, or a run directory for its first one")
    parser.add_argument(
        "--model",
        required=True,
        metavar="MODEL",
        help="FILE.py:NAME or MODULE:NAME of what builds the model, or a Transformers folder or name",
    )
    parser.add_argument(
        "--weights", type=Path, help="a state dict, safetensors, DeepSpeed's model states, or a LoRA adapter"
    )
    parser.add_argument("--device", default="cpu", help="where to run (default: cpu)")


def run(arguments: argparse.Namespace) -> int:
    path = _choose_file(arguments.path)
    try:
        from ds_guard.runtime.diagnosis.offline import replay_file
    except ModuleNotFoundError as error:
        raise UsageError(needs_extra("replay", error)) from None
    try:
        outcome = replay_file(path, arguments.model, arguments.weights, arguments.device)
    except UsageError as error:  # it may quote the model's own error
        raise UsageError(printable(str(error))) from None
    print("\n".join(map(printable, [*_context(outcome), *_layer_table(outcome), *_verdict(outcome)])))
    return 0 if outcome.finding.culprit else 1


def _choose_file(path: Path) -> Path:
    """Return the file that was named, or a run directory's earliest replay file."""
    if not path.is_dir():
        if not path.exists():
            raise UsageError(f"no such file: {path}")
        return path
    files = [*path.glob("replays/step*.pt"), *path.glob("step*-rank*.pt")]
    if not files:
        raise UsageError(f"{path} holds no replay file; they are saved only with save_replays above 0")
    return min(files, key=lambda file: (len(file.name.partition("-")[0]), file.name))


def _context(outcome: Outcome) -> list[str]:
    replay, other = outcome.replay, outcome.other_weights
    lines = [f"step {replay.step}, rank {replay.rank}, micro-batch {replay.micro_batch}"]
    if other:
        lines.append(
            f"warning: these are not the weights of the incident: {len(other)} of {len(replay.fingerprints)} "
            f"tensors differ, first {other[0]}"
        )
    elif replay.fingerprints:
        lines.append("the weights are those of the incident")
    else:
        lines.append("warning: the file cannot tell whether these are the weights of the incident")
    return lines


def _layer_table(outcome: Outcome) -> list[str]:
    rows = [(printable(name) or "(model)", stats) for name, stats in outcome.layers]
    width = max((len(name) for name, _ in rows), default=6)
    lines = ["", f"{'module':{width}}   finite_absmax        nan        inf"]
    lines += [f"{name:{width}}   {s.finite_absmax:13.3g}   {s.nan:8}   {s.inf:8}" for name, s in rows]
    return [*lines, ""]


def _verdict(outcome: Outcome) -> list[str]:
    from ds_guard.runtime.reporting.wording import describe_origin

    culprit = outcome.finding.culprit
    is_certain = bool(outcome.replay.fingerprints) and not outcome.other_weights
    if culprit is None:
        doubt = "inconclusive: no fault with these weights, which may not be those that had it"
        reason = outcome.finding.reason
        return [reason.text if reason and is_certain else doubt]
    origin = Origin(phase=culprit.phase, module=culprit.module, value=culprit.value, detail=culprit.detail)
    lines = (
        [] if is_certain else ["inconclusive: these weights have a fault, which may not be the incident's"]
    )
    lines.append(
        f"{'origin ' if is_certain else 'origin?'}  {describe_origin(origin, culprit.samples or [])}"
    )
    if culprit.source:
        file, _, number = culprit.source.rpartition(":")
        lines += [f"source   {culprit.source}", f"         {linecache.getline(file, int(number)).strip()}"]
    return lines
