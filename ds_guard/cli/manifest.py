"""`ds-guard manifest`: writes a run's JSON manifest."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ds_guard.ops.manifest import render_manifest, write_manifest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the directory that holds events.jsonl")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: RUN_DIR/manifest.json; - for stdout"
    )
    parser.add_argument("--no-hashes", action="store_true", help="list checkpoint files without reading them")


def run(arguments: argparse.Namespace) -> int:
    if arguments.output == Path("-"):
        sys.stdout.write(render_manifest(arguments.run_dir, not arguments.no_hashes))
    else:
        print(write_manifest(arguments.run_dir, arguments.output, not arguments.no_hashes))
    return 0
