"""`validate-config`: finds mistakes in DeepSpeed configs and in the launches that use them."""

from __future__ import annotations

import argparse
import gc
import io
import os
import sys
from pathlib import Path
from typing import Any

from ds_guard.cli.values import gibibytes, rule_names
from ds_guard.config.document import MAX_BYTES, Document
from ds_guard.errors import UsageError
from ds_guard.escaping import printable
from ds_guard.knowledge.frontends import FRONTENDS
from ds_guard.lint.api import checked_release, release_note, target_release
from ds_guard.lint.finding import Finding
from ds_guard.lint.output.reporter import FORMATS, Totals, fails, open_reporter
from ds_guard.lint.project.requirements import Pins
from ds_guard.lint.project.settings import SettingsFinder
from ds_guard.lint.project.sources import STDIN, Source, Sources

_SETTING_FLAGS = (
    *("strict", "advice", "world_size", "frontend", "deepspeed_version", "select", "ignore"),
    *("gpu_memory", "host_memory"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 0 if there is no error (with --strict, no warning either), 1 if there is, and 2 if it "
        "could not run. Defaults come from [tool.ds_guard] in pyproject.toml."
    )
    add = parser.add_argument
    add(
        "paths",
        nargs="*",
        metavar="PATH",
        help="a config, script, recipe, page, notebook or directory, or - for stdin (default: .)",
    )
    add("--command", metavar="'COMMAND'", help="lint this command line, as if typed in the working directory")
    add("--format", choices=FORMATS, default="text", help="the output format (default: text)")
    add("--strict", action="store_true", default=None, help="fail on warnings too")
    add("--advice", action="store_true", default=None, help="show harmless advice too")
    add("--world-size", type=int, metavar="N", help="the number of ranks that the run will have")
    add("--gpu-memory", type=gibibytes, metavar="GIB", help="report a launch that cannot fit on such a GPU")
    add("--host-memory", type=gibibytes, metavar="GIB", help="report one that offloads more than a node has")
    add("--frontend", choices=FRONTENDS, help="what hands the config to DeepSpeed (default: auto)")
    add("--deepspeed-version", metavar="X.Y[.Z]", help="default: the installed release, else the newest")
    add("--select", action="extend", type=rule_names, metavar="RULE[,RULE]", help="report only these rules")
    add("--ignore", action="extend", type=rule_names, metavar="RULE[,RULE]", help="pass over these rules")
    add("--discover", action="store_true", help="pass over the named files that a walk would pass over")
    fixing = parser.add_mutually_exclusive_group()
    fixing.add_argument("--fix", action="store_true", help="apply the safe fixes in place")
    fixing.add_argument("--diff", action="store_true", help="print the fixes as a patch; change nothing")
    add("--unsafe-fixes", action="store_true", help="with --fix or --diff: also those that change training")


def run(arguments: argparse.Namespace) -> int:
    paths = arguments.paths or ([os.curdir] if arguments.command is None else [])
    if arguments.unsafe_fixes and not (arguments.fix or arguments.diff):
        raise UsageError("--unsafe-fixes needs --fix or --diff")
    if arguments.command == []:  # what argparse makes of `--command=--`
        raise UsageError("--command needs a command line")
    # A walk keeps millions of small objects alive, and the collector would spend a fifth of the time on them.
    gc.set_threshold(100_000, 1000)
    settings = SettingsFinder(_given_settings(arguments))
    sources = Sources(paths, settings, arguments.discover, _warn, arguments.command)
    first = paths[0] if paths else os.curdir
    first = os.path.join(first, "any") if os.path.isdir(first) else first
    options = Pins(filter(os.path.isdir, paths)).options_for(first, settings.for_file(first).options)

    # A patch or a fixed text takes stdout for itself, so that it can be piped.
    stream = sys.stderr if arguments.diff or (arguments.fix and STDIN in paths) else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    reporter = open_reporter(arguments.format, stream, target_release(options))
    totals, status = Totals(passed_over=sources.passed_over()), 0
    patched: set[str] = set()
    for source in sources.configs_first() if arguments.fix else sources:
        document, findings = source.document, source.lint(source.document)
        # A link and its target are one file, and a patch that changes it twice does not apply.
        if arguments.fix or (arguments.diff and os.path.realpath(source.path) not in patched):
            patched.add(os.path.realpath(source.path))
            try:
                document, findings = _fix(source, findings, arguments, totals)
            except BrokenPipeError:
                raise
            except (OSError, UsageError) as error:
                _warn(f"cannot fix {document.name}: {getattr(error, 'strerror', error)}")
                status = 2
            sources.update(source, document)
        for launch in source.launches:
            reporter.add_launch(launch)
        reporter.add_file(document, findings, source.settings.strict)
        _count(totals, findings, arguments)
        status = max(status, int(any(fails(finding, source.settings.strict) for finding in findings)))
    used = list(sources.used_options) or [options]
    for note in filter(None, dict.fromkeys(map(release_note, used))):
        _warn(note)
    reporter.release = "; ".join(dict.fromkeys(map(checked_release, used)))
    totals.releases = list(dict.fromkeys(map(target_release, used)))
    reporter.finish(totals)
    return status


def _given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _SETTING_FLAGS if (value := getattr(arguments, name)) is not None}


def _warn(message: str) -> None:
    print(f"validate-config: {printable(message)}", file=sys.stderr)


def _count(totals: Totals, findings: list[Finding], arguments: argparse.Namespace) -> None:
    totals.files += 1
    for finding in findings:
        totals.severities[finding.severity] += 1
        # A fix that is left after fixing was refused, and must not be offered again.
        if finding.fix and finding.fix.safe:
            totals.fixable += not arguments.fix
        elif finding.fix:
            totals.fixable_unsafely += not (arguments.fix and arguments.unsafe_fixes)


def _fix(
    source: Source, findings: list[Finding], arguments: argparse.Namespace, totals: Totals
) -> tuple[Document, list[Finding]]:
    """Returns the file as it stands afterwards, and its findings."""
    from ds_guard.lint.fixes.applying import fix_document
    from ds_guard.lint.fixes.writing import unified_diff, write_fixed

    before = source.document
    fixed = fix_document(before, source.lint, arguments.unsafe_fixes)
    if arguments.diff:
        for line in unified_diff(before.name, before.text, fixed.document.text):
            _emit(line.encode("utf-8", "surrogateescape"))
        return before, findings
    if source.path == STDIN:
        _emit(fixed.document.text.encode() if fixed.applied else source.piped)
        if len(source.piped) > MAX_BYTES:  # the rest was never read, and must not be lost
            for chunk in iter(lambda: sys.stdin.buffer.read(2**20), b""):
                _emit(chunk)
    elif fixed.applied:
        write_fixed(Path(source.path), before.text, fixed.document.text)
    totals.fixed += fixed.applied
    return fixed.document, fixed.remaining


def _emit(data: bytes) -> None:
    """Exact bytes for a pipe or a file, and plain text for a terminal."""
    if sys.stdout.isatty():
        for line in data.splitlines():
            print(printable(line.decode("utf-8", "replace").expandtabs(4)))
    else:
        sys.stdout.buffer.write(data)
