"""Reads the commands that a page, a notebook, a job's YAML file or a Python program holds, as scripts."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import pairwise

from ds_guard.config.document import Document, Span
from ds_guard.config.reading import YAML_SUFFIXES
from ds_guard.knowledge.launchers import STARTS_A_PROGRAM
from ds_guard.launch.command import Command, Place, Script
from ds_guard.launch.excerpt import Excerpt, Relocation
from ds_guard.launch.job_file import job_commands
from ds_guard.launch.makefile import with_variables
from ds_guard.launch.markdown import TextFilter, code_blocks, launch_lines
from ds_guard.launch.notebook import notebook_commands
from ds_guard.launch.python_commands import python_commands

_BLANK = "left_to_the_reader"
# Placeholders that a shell would take for syntax: <path>, {x}, {{ x }}, [options] and `...`. Tags are none.
_BRACKETED = re.compile(
    r"\$?(?<!<)<(?![\s<(]|/\w+>|(\w+)>(?s:.{0,400}?)</\1>)[^<>\n|]{1,80}(?<![\s\d&])\d*>"
    r"|(?<!\$)\{\{? *[^\W\d][\w .-]{0,80}\}\}?"
    r"|(?<=\s)\[(?:-|[^\W\d])[^\[\]\n,]{1,80}\](?=\s|$)|(?<![\w.])(?:\.{3,}|…+)(?![\w.])"
)
# A page may explain each line of a command beside it, or between the lines. It is read as it is meant.
_EXPLANATION = re.compile(r"(?<=\\)(?:(?:[ \t]*#.*)?(?:\n[ \t]*#.*)+(?=\n[ \t]*-)|[ \t]*#.*)")
_WRITES_JSON = re.compile(r"^cat .*\.json\b", re.MULTILINE)
_LABEL = re.compile(r"^[ \t]*\([A-Z]+\) +(?=\w)", re.MULTILINE)  # as in "(SLURM) srun ..."
# Such a variable or flag has no bearing on the job.
_OF_A_SERVICE = re.compile(r"KEY|TOKEN|SECRET|ENDPOINT|URL|^WANDB_|^--.*(?:wandb|[_-]key$|[_-]token$)")
_PLACEHOLDER = re.compile(
    rf"{_BLANK}|(?i:(?<!--)path[/_-](?:to|for|of)(?![a-z])|(?<![a-z])(?:your[_/-]|xxx))|YOUR|^(?:ARGS|OPTIONS|FLAGS)$"
)


def read_page(page: Document, read: Callable[[Document], Script], is_wanted: TextFilter) -> Iterator[Script]:
    """Yield a script for each block that may hold a launch. Its places are in the page.

    `is_wanted` is a quick test of whether text may show one.
    Raises NotebookError or JobFileError for a file that cannot be parsed.
    """
    for block in _blocks(page, is_wanted):
        writes_config = is_notebook(page) and _WRITES_JSON.search(block.text)
        if not (is_wanted(block.text) and (writes_config or STARTS_A_PROGRAM.search(block.text))):
            continue
        block = block.sub(_LABEL, "").sub(_EXPLANATION, "").sub(_BRACKETED, f"${{{_BLANK}}}")
        if script := _followed(block, page, read):
            yield script
            continue
        # The block mixes commands with prose or output.
        scripts = [_followed(line, page, read) for line in launch_lines(block)]
        yield from filter(None, scripts)
        if not (scripts and all(scripts)) and "deepspeed" in block.text:
            yield Script((), unfollowed=(Place(page, Span(block.origins[0], block.origins[0])),))


def is_notebook(page: Document) -> bool:
    """Return whether the page is run, so that a config which it writes is used even without a command."""
    return page.name.lower().endswith(".ipynb")


def is_template(command: Command) -> bool:
    """Whether the reader of the page is meant to fill something in."""
    start, end = command.place.span
    prefixes = [
        word
        for name, word in command.environment.items()
        if start <= word.place.span.start < end and not _OF_A_SERVICE.search(name)
    ]
    words = [
        word
        for flag, word in pairwise(command.words)
        if not (flag.text[:2] == "--" and _OF_A_SERVICE.search(flag.text))
    ]
    return any(_PLACEHOLDER.search(word.text) for word in (*prefixes, *command.words[:1], *words))


def _blocks(page: Document, is_wanted: TextFilter) -> Iterator[Excerpt]:
    name, whole = page.name.lower(), Excerpt.whole(page.text)
    if name.endswith(YAML_SUFFIXES):
        return job_commands(page.text)
    if name.endswith(".py"):
        return python_commands(page.text)
    if is_notebook(page):
        return notebook_commands(page.text, is_wanted)
    if name.endswith("makefile"):
        return launch_lines(with_variables(whole))
    return launch_lines(whole) if name.endswith(".rst") else code_blocks(whole, is_wanted)


def _followed(block: Excerpt, page: Document, read: Callable[[Document], Script]) -> Script | None:
    relocation = Relocation(block, page)
    script = read(relocation.copy)
    is_lost = script.unfollowed or any(document is relocation.copy for document, _ in script.problems)
    return None if is_lost else relocation.script(script)
