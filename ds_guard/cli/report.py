"""`ds-guard report`: writes a run's HTML report."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ds_guard.events.models import REPORT_FILE
from ds_guard.files import replace_file
from ds_guard.ops.report.page import render_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="a guarded or supervised run")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: RUN_DIR/report.html; - for stdout")


def run(arguments: argparse.Namespace) -> int:
    page = render_report(arguments.run_dir)
    if arguments.output == "-":
        sys.stdout.buffer.write(page.encode())
        return 0
    path = Path(arguments.output or arguments.run_dir / REPORT_FILE)
    replace_file(path, page)
    print(path)
    return 0
