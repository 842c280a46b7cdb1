"""The way in: from a script's text to the commands that it would start."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable

from ds_guard.config.document import Document, Problem, Span
from ds_guard.launch.command import Command, Script, Word, WrittenFile
from ds_guard.launch.shell import slurm
from ds_guard.launch.shell.dialect import OTHER_LANGUAGE
from ds_guard.launch.shell.interpreter import Interpreter
from ds_guard.launch.shell.limits import Budget, LimitError
from ds_guard.launch.shell.sources import Sources
from ds_guard.launch.shell.state import ARGUMENTS
from ds_guard.launch.shell.text import START, Kind, Text


def read_script(
    document: Document,
    root: str,
    follows_scripts: bool = False,
    name_of: Callable[[str], str] = str,
    is_idle: Callable[[str], bool] = lambda path: False,
    without_default: frozenset[str] = frozenset(),
) -> Script:
    """Follows `document.text`, and reads only files under `root`. Bad input is recorded, never raised.

    `follows_scripts` also reads the project's scripts that it starts, with the arguments that it gives them.
    `is_idle` tells by its path a script that has no bearing on a launch, which is then not followed.
    `name_of` gives the name by which findings know another file.
    For the variables in `without_default`, `${NAME:-default}` is unknown.
    """
    budget = Budget()
    sources = Sources(document, root, budget, name_of)
    shell = Interpreter(sources, budget, lambda path: follows_scripts and not is_idle(path))
    shell.without_default = without_default
    header: tuple[Word, ...] = ()
    written: tuple[WrittenFile, ...] = ()
    try:
        source = sources.add(document)
        if words := slurm.header(source):
            header = tuple(shell.results.word(word.chars, word.span(shell.span)) for word in words)
            shell.slurm_options = header
            shell.slurm_variables = slurm.job_variables(words, Text.at(START, words[0].span(shell.span)))
        path = shell.made(os.path.abspath(document.name)) if os.path.isfile(document.name) else None
        shell.name_script(path, "0", "BASH_SOURCE")
        shell.set_arguments([shell.made(shell.unknowns.named(ARGUMENTS, Kind.LIST))])
        if OTHER_LANGUAGE.match(source.chars):
            sources.pass_over(Span(0, 0))
        else:
            shell.run_text(source, is_script=True)
        written = tuple(shell.results.file(file) for file in dict.fromkeys(shell.versions.values()))
    except (LimitError, RecursionError) as error:
        what = error if isinstance(error, LimitError) else "nests statements too deeply"
        help = "look here for an endless loop or expansion; the rest of the script is not checked"
        span = Span(shell.span.start, max(shell.span.end, shell.span.start + 1))
        sources.report(Problem(f"the script {what}, which is ds_guard's limit", help, span, over_limit=True))
    problems, cuts, unfollowed = tuple(sources.problems), tuple(sources.cuts), tuple(sources.unfollowed)
    return Script(_distinct(shell.commands), header, written, problems, cuts, unfollowed, shell.has_skipped)


def _distinct(commands: list[Command]) -> tuple[Command, ...]:
    """Drops repeats, since a loop may start the very same command many times."""
    places = Counter((command.place.document.name, command.place.span) for command in commands)
    first: dict[object, Command] = {}
    for command in commands:
        place = command.place.document.name, command.place.span
        first.setdefault(place if places[place] == 1 else (place, _contents(command)), command)
    return tuple(first.values())


def _contents(command: Command) -> object:
    words = tuple((word.text, word.place.span) for word in (*command.slurm, *command.words))
    environment = tuple((name, word.text) for name, word in command.environment.items())
    written = tuple((path, file.text, file.is_whole) for path, file in command.written.items())
    return words, environment, command.directory, written
