"""`ds-guard check-checkpoint`: scans checkpoints, and says which can be resumed from."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.layout import Checkpoint, find_checkpoints, read_latest
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.scan import scan
from ds_guard.errors import UsageError
from ds_guard.escaping import printable
from ds_guard.terminal import ProgressLine

MAX_PROBLEMS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        type=Path,
        metavar="DIR",
        help="a save directory, Trainer's output_dir, or one checkpoint",
    )
    parser.add_argument("--until-clean", action="store_true", help="stop at the newest clean checkpoint")
    parser.add_argument("--format", choices=["text", "json"], default="text")
    parser.epilog = (
        "Exits with 0 if every scanned checkpoint is clean or unverified, 1 if not, and 2 if there is none."
    )


def run(arguments: argparse.Namespace) -> int:
    directory: Path = arguments.directory
    if not directory.is_dir():
        raise UsageError(
            f"{directory} is not a directory" if directory.exists() else f"{directory} does not exist"
        )
    checkpoints = find_checkpoints(directory.resolve())
    if not checkpoints:
        raise UsageError(f"{directory} holds no DeepSpeed or Trainer checkpoint")
    latest = read_latest(directory)
    results = []
    for checkpoint in checkpoints:
        problems = _scan_with_progress(checkpoint)
        results.append((checkpoint, problems))
        if arguments.format == "text":
            _print_result(checkpoint, problems)
        is_last_saved = checkpoint.tag == latest or checkpoint.is_trainer_folder
        if arguments.until_clean and not (_damage(problems) if is_last_saved else problems):
            break
    newest_clean = next((checkpoint.tag for checkpoint, problems in results if not problems), None)
    if arguments.format == "json":
        entries = [_entry(checkpoint, problems) for checkpoint, problems in results]
        print(
            json.dumps({"version": 1, "newest_clean": newest_clean, "latest": latest, "checkpoints": entries})
        )
    else:
        named = next((problems for checkpoint, problems in results if checkpoint.tag == latest), [])
        if _damage(named):
            print(printable(f"warning: `latest` names {latest}, so load_checkpoint would pick it"))
        elif named:
            print(printable(f"`latest` names {latest}, so a restart resumes from it"))
        print(printable(f"newest clean tag: {newest_clean or 'none'}"))
    return int(any(_damage(problems) for _, problems in results))


def _damage(problems: list[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.is_damage]


def _verdict(problems: list[Problem]) -> str:
    return ", ".join(dict.fromkeys(problem.kind for problem in _damage(problems) or problems)) or "clean"


def _entry(checkpoint: Checkpoint, problems: list[Problem]) -> dict[str, Any]:
    return {
        "tag": checkpoint.tag,
        "step": checkpoint.step,
        "verdict": _verdict(problems),
        "problems": [problem.model_dump() for problem in _damage(problems)],
        "unverified": [problem.model_dump() for problem in problems if not problem.is_damage],
    }


def _scan_with_progress(checkpoint: Checkpoint) -> list[Problem]:
    total = sum(file.stat().st_size for file in checkpoint.files if file.exists())
    notes = {file: f"shard {at}/{len(checkpoint.files)}" for at, file in enumerate(checkpoint.files, 1)}
    with ProgressLine(f"scanning {checkpoint.tag}", total) as line:
        return list(scan(checkpoint, lambda file, nbytes: line.advance(nbytes, notes[file])))


def _print_result(checkpoint: Checkpoint, problems: list[Problem]) -> None:
    print(printable(f"{checkpoint.tag}: {_verdict(problems)}"))
    problems = _damage(problems) or problems
    # A damaged file matters more than the hundredth bad tensor.
    for problem in sorted(problems, key=lambda one: one.tensor is not None)[:MAX_PROBLEMS_SHOWN]:
        print(printable(f"  {problem}"))
    if len(problems) > MAX_PROBLEMS_SHOWN:
        print(f"  and {len(problems) - MAX_PROBLEMS_SHOWN} more; --format json lists them all")
    sys.stdout.flush()
