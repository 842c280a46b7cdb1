"""ds-guard rule"""

from __future__ import annotations

import argparse

from ds_guard.lint import rule_docs
from ds_guard.lint.api import find_rule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("name", nargs="?", metavar="NAME", help="the rule to explain; without it, list them")
    choice.add_argument("--markdown", action="store_true", help="print every rule, as docs/rules.md has them")


def run(arguments: argparse.Namespace) -> int:
    if arguments.name is not None:
        print(rule_docs.explain(find_rule(arguments.name)))
    else:
        print(rule_docs.markdown() if arguments.markdown else rule_docs.listing())
    return 0
