"""`ds-guard check-checkpoint`: scans checkpoints and exported models, and says which can be used."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ds_guard.checkpoints.contents import Progress
from ds_guard.checkpoints.exports import Export, exports_under, unusual_exports
from ds_guard.checkpoints.layout import SHARD_SUFFIXES, Checkpoint, find_checkpoints, read_latest
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.scan import scan, scan_export, scan_exports_of
from ds_guard.errors import UsageError
from ds_guard.escaping import printable
from ds_guard.terminal import ProgressLine

MAX_PROBLEMS_SHOWN = 20


class _Result(NamedTuple):
    checkpoint: Checkpoint
    problems: list[Problem]
    resume_problems: list[Problem]
    """Those of them that a restart would meet."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        type=Path,
        metavar="DIR",
        help="a save directory, Trainer's output_dir, one checkpoint, or an exported model or adapter",
    )
    parser.add_argument("--until-clean", action="store_true", help="stop at the newest clean checkpoint")
    parser.add_argument("--format", choices=["text", "json"], default="text")
    parser.epilog = (
        "Exits with 0 if all that was scanned is clean or unverified, 1 if not, and 2 if there is nothing."
    )


def run(arguments: argparse.Namespace) -> int:
    path: Path = arguments.directory
    root, checkpoints, exports = _find(path)
    is_text, latest = arguments.format == "text", read_latest(root)
    export_results = []
    for export in exports:
        name = os.path.relpath(export.path, root)
        export_results.append((name, problems := _scan_export(export, root, name)))
        if is_text:
            _print_result(name, problems)
    results = []
    for checkpoint in checkpoints:
        results.append(result := _scan_checkpoint(checkpoint))
        if is_text:
            _print_result(checkpoint.tag, result.problems)
            if _damage(result.problems) and not _damage(result.resume_problems):
                print("  only its exported copy is affected, so a restart can still resume from it")
        is_last_saved = checkpoint.tag == latest or checkpoint.is_trainer_folder
        if arguments.until_clean and not (_damage(result.problems) if is_last_saved else result.problems):
            break
    newest_clean = next((result.checkpoint.tag for result in results if not result.problems), None)
    if not is_text:
        answer = {
            "version": 1,
            "newest_clean": newest_clean,
            "latest": latest,
            "checkpoints": [
                {"tag": one.checkpoint.tag, "step": one.checkpoint.step, **_entry(one.problems)}
                for one in results
            ],
            "exports": [{"name": name, **_entry(problems)} for name, problems in export_results],
        }
        print(json.dumps(answer))
    elif checkpoints:
        named = next((one.resume_problems for one in results if one.checkpoint.tag == latest), [])
        if _damage(named):
            print(printable(f"warning: `latest` names {latest}, so load_checkpoint would pick it"))
        elif named:
            print(printable(f"`latest` names {latest}, so a restart resumes from it"))
        print(printable(f"newest clean tag: {newest_clean or 'none'}"))
    all_problems = [one.problems for one in results] + [problems for _, problems in export_results]
    return int(any(map(_damage, all_problems)))


def _find(path: Path) -> tuple[Path, list[Checkpoint], list[Export]]:
    """Return the folder that names are relative to, its checkpoints, and the exports outside of them."""
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist")
    if path.is_file() and path.suffix in SHARD_SUFFIXES and not path.name.endswith("_states.pt"):
        return path.parent, [], [Export(path, [path])]
    if not path.is_dir():
        raise UsageError(f"{path} is neither a directory nor a file of exported weights")
    root = path.resolve()
    checkpoints = find_checkpoints(root)
    exports = exports_under(root, checkpoints)
    if not (checkpoints or exports or (exports := unusual_exports(root))):
        raise UsageError(f"{path} holds no DeepSpeed or Trainer checkpoint, and no exported model or adapter")
    return root, checkpoints, exports


def _damage(problems: list[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.is_damage]


def _verdict(problems: list[Problem]) -> str:
    return ", ".join(dict.fromkeys(problem.kind for problem in _damage(problems) or problems)) or "clean"


def _entry(problems: list[Problem]) -> dict[str, Any]:
    return {
        "verdict": _verdict(problems),
        "problems": [problem.model_dump() for problem in _damage(problems)],
        "unverified": [problem.model_dump() for problem in problems if not problem.is_damage],
    }


@contextmanager
def _progress(name: str, files: list[Path]) -> Iterator[Progress]:
    total = sum(file.stat().st_size for file in files if file.exists())
    notes = {file: f"shard {at}/{len(files)}" for at, file in enumerate(files, 1)}
    with ProgressLine(f"scanning {name}", total) as line:
        yield lambda file, nbytes: line.advance(nbytes, notes.get(file, ""))


def _scan_export(export: Export, root: Path, name: str) -> list[Problem]:
    with _progress(name, export.files) as progress:
        return list(scan_export(export, root, progress))


def _scan_checkpoint(checkpoint: Checkpoint) -> _Result:
    with _progress(checkpoint.tag, checkpoint.files) as progress:
        own = list(scan(checkpoint, progress))
        known = set(map(str, own))
        more = [problem for problem in scan_exports_of(checkpoint, progress) if str(problem) not in known]
    # Without DeepSpeed's state, the export is what a restart loads.
    return _Result(checkpoint, own + more, own if checkpoint.state_dir else own + more)


def _print_result(name: str, problems: list[Problem]) -> None:
    print(printable(f"{name}: {_verdict(problems)}"))
    problems = _damage(problems) or problems
    # A damaged file matters more than the hundredth bad tensor.
    for problem in sorted(problems, key=lambda one: one.tensor is not None)[:MAX_PROBLEMS_SHOWN]:
        print(printable(f"  {problem}"))
    if len(problems) > MAX_PROBLEMS_SHOWN:
        print(f"  and {len(problems) - MAX_PROBLEMS_SHOWN} more; --format json lists them all")
    if any(problem.kind == "empty" for problem in problems):
        print("  under ZeRO-3, weights must be gathered before they are exported")
    sys.stdout.flush()
