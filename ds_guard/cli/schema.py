"""ds-guard schema"""

from __future__ import annotations

import argparse
import json
import sys

from ds_guard.lint.api import LintOptions, check_options, release_note
from ds_guard.lint.json_schema import json_schema


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--deepspeed-version", metavar="X.Y[.Z]", help="default: the installed release, else the newest known"
    )


def run(arguments: argparse.Namespace) -> int:
    options = LintOptions(deepspeed_version=arguments.deepspeed_version)
    if note := release_note(options):
        print(f"note: {note}", file=sys.stderr)
    print(json.dumps(json_schema(check_options(options)), indent=2))
    return 0
