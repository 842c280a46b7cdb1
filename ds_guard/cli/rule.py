"""ds-guard rule"""

from __future__ import annotations

import argparse

from ds_guard.lint import rule_docs
from ds_guard.lint.api import find_rule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the rule to explain; without it, list them")
    parser.add_argument(
        "--markdown", action="store_true", help="print every rule in full, as a Markdown page"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.markdown:
        print(rule_docs.markdown())
    else:
        print(rule_docs.listing() if arguments.name is None else rule_docs.explain(find_rule(arguments.name)))
    return 0
