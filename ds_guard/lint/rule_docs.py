"""Explains rules, on the terminal and as docs/rules.md."""

from __future__ import annotations

import json
import textwrap
from pathlib import PurePath
from typing import Any

from ds_guard.config.document import Document
from ds_guard.config.reading import parse_document
from ds_guard.lint.api import all_rules
from ds_guard.lint.rule import Example, Rule

_WIDTH = 100
_LANGUAGES = {".sh": "bash", ".slurm": "bash", ".json": "json", ".yaml": "yaml", ".py": "python"}
_INTRODUCTION = """\
# Lint rules

<!-- Generated: ds-guard rule --markdown > docs/rules.md -->

An **error** means that the run fails. A **warning** means that it runs, but not as written or not safely.
**Advice** is harmless, and shown with `--advice`. The table gives the worst that a rule reports: the same
fault can be a warning where a block ignores it, in an older release, or where only some front ends hit it.
`ds-guard rule NAME` prints one entry.
"""


def example_text(example: Example) -> str:
    if isinstance(example, str):
        return example.rstrip("\n")
    members = [f"  {json.dumps(name)}: {_value_text(value)}" for name, value in example.items()]
    return "{\n" + ",\n".join(members) + "\n}"


def _value_text(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) < 80 else json.dumps(value, indent=2).replace("\n", "\n  ")


def example_document(rule: Rule, example: Example) -> Document:
    return parse_document(example_text(example), "launch.yaml" if rule.subject == "accelerate" else "ds.json")


def _conditions(rule: Rule) -> str:
    if rule.subject == "launch":
        return "In each example, lint the first file. The passing one shows only the files that differ."
    options = rule.options
    flags = [f"--frontend {options.frontend}"]
    flags += [f"--world-size {options.world_size}"] if options.world_size else []
    flags += [f"--deepspeed-version {options.deepspeed_version}"] if options.deepspeed_version else []
    flags += [f"--gpu-memory {options.gpu_memory:g}"] if options.gpu_memory else []
    flags += [f"--host-memory {options.host_memory:g}"] if options.host_memory else []
    needs = f" Running them needs {rule.needs}." if rule.needs else ""
    return f"The examples are for `{' '.join(flags)}`.{needs}"


def _paragraphs(rule: Rule) -> list[str]:
    texts = [rule.summary, *rule.explanation.split("\n\n"), _conditions(rule)]
    return [
        textwrap.fill(text, _WIDTH, break_on_hyphens=False, break_long_words=False) for text in texts if text
    ]


def _listings(rule: Rule) -> list[tuple[str, str, str]]:
    """The title, the language and the text of each file in the examples."""
    failing, passing = rule.failing, rule.passing
    if rule.subject != "launch":
        language = "yaml" if rule.subject == "accelerate" else "json"
        return [("Failing", language, example_text(failing)), ("Passing", language, example_text(passing))]
    assert isinstance(failing, dict) and isinstance(passing, dict)
    changed = {name: text for name, text in passing.items() if failing.get(name) != text}
    listings = []
    for title, files in (("Failing", failing), ("Passing", changed)):
        for name, text in files.items():
            if text:
                language = _LANGUAGES.get(PurePath(name).suffix, "text")
                listings.append((f"{title}, `{name}`", language, example_text(text)))
        if only_named := [name for name, text in files.items() if not text]:
            listings.append((f"{title}, files whose names alone count", "text", "\n".join(only_named)))
    return listings


def explain(rule: Rule) -> str:
    blocks = [f"{title}:\n{textwrap.indent(text, '    ')}" for title, _, text in _listings(rule)]
    return "\n\n".join([f"{rule.name} ({rule.severity})", *_paragraphs(rule), *blocks])


def _sorted_rules() -> list[Rule]:
    return sorted(all_rules().values(), key=lambda rule: rule.name)


def listing() -> str:
    width = max(map(len, all_rules()))
    return "\n".join(f"{rule.name:{width}}  {rule.severity:7}  {rule.summary}" for rule in _sorted_rules())


def markdown() -> str:
    rules = _sorted_rules()
    table = ["| Rule | Severity | Finds |", "|---|---|---|"]
    table += [f"| [{rule.name}](#{rule.name}) | {rule.severity} | {rule.summary} |" for rule in rules]
    sections = []
    for rule in rules:
        sections += [f"## {rule.name}", *_paragraphs(rule)]
        sections += [f"{title}:\n\n```{language}\n{text}\n```" for title, language, text in _listings(rule)]
    return "\n\n".join([_INTRODUCTION.rstrip(), "\n".join(table), *sections])
