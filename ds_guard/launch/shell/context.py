"""What expansions and builtins may ask of the shell that runs them."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Literal

from ds_guard.config.document import Span
from ds_guard.launch.command import Word
from ds_guard.launch.shell import paths
from ds_guard.launch.shell.arithmetic import evaluate
from ds_guard.launch.shell.limits import Budget
from ds_guard.launch.shell.sources import Sources
from ds_guard.launch.shell.state import ARGUMENTS, File, State, Variable
from ds_guard.launch.shell.text import Kind, Text, Unknowns, is_known, kinds_in

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
NOWHERE = Span(0, 0)
FROM_OUTSIDE = Variable({}, NOWHERE)
"""Stands in for a hidden variable that the script had not set."""

JumpKind = Literal["break", "continue", "return", "exit"]

_CHANGING = frozenset({"RANDOM", "SRANDOM", "SECONDS", "LINENO", "EPOCHSECONDS", "EPOCHREALTIME", "?", "!"})
_ALWAYS_SET = frozenset({"HOME", "USER", "HOSTNAME", "PATH", "UID", "OLDPWD", "$", "-"})


class Context(ABC):
    """The state of the path that is being followed, and the ways to read and change it."""

    def __init__(self, sources: Sources, budget: Budget) -> None:
        self.sources = sources
        self.budget = budget
        self.unknowns = Unknowns()
        self.state = State()
        self.slurm_options: tuple[Word, ...] = ()
        self.slurm_variables: dict[str, Text] | None = None
        """What Slurm sets for certain. None for a script without a header."""
        self.versions: dict[int, File] = {}
        """The last version of each file, by the write that began it."""
        self.input: Text | None = None
        """What the current command can read, if that is known."""
        self.span = NOWHERE
        """Where the current statement stands."""
        self.target = ""
        """The variable that is being assigned. It gives its name to what cannot be known."""
        self.call_depth = 0
        self.without_default: frozenset[str] = frozenset()
        """The variables for which `${NAME:-default}` is as unknown as `$NAME`."""

    @abstractmethod
    def run_text(self, source: Text, is_script: bool = False) -> None:
        """Follows commands in this shell. A syntax error ends a script, but not `eval` or backticks."""

    @abstractmethod
    def capture(self, source: Text) -> Text:
        """Follows commands in a subshell, and returns what they print."""

    @abstractmethod
    def jump(self, kind: JumpKind, levels: int = 1) -> None:
        """Ends the current path here, for a statement further out to take up."""

    def unknown(self, name: str, kind: Kind = Kind.ANYTHING) -> Text:
        return self.made(self.unknowns.fresh(self.target or name, kind))

    def made(self, chars: str) -> Text:
        return Text.at(chars, self.span)

    def lookup(self, name: str) -> Variable | None:
        """Returns a variable, or None if it comes from outside the script."""
        if name == "PWD":
            return Variable.of([self.made(paths.absolute(self.state.directory))], self.span)
        if variable := self.state.variables.get(name):
            return variable
        if self.slurm_variables and name in self.slurm_variables:
            return Variable.of([self.slurm_variables[name]], self.span)
        return None

    def outside(self, name: str) -> Text:
        if name in _CHANGING:
            return self.made(self.unknowns.fresh(name, Kind.ONE_WORD))
        if name in _ALWAYS_SET or (self.slurm_variables is not None and name.startswith("SLURM")):
            return self.made(self.unknowns.named(name, Kind.ONE_WORD))
        return self.made(
            self.unknowns.named(name, Kind.OUTSIDE if self.state.takes_defaults else Kind.ANYTHING)
        )

    def item(self, name: str, key: str = "0") -> Text | None:
        """Returns a scalar's value or an array's item, or None if it is known to be unset."""
        variable = self.lookup(name)
        if variable is None:
            return self.outside(name if key == "0" else f"{name}[{key}]")
        open_from = variable.open_from
        if "A" in variable.attributes:
            return variable.items.get(key) if open_from is None else self.unknown(name)
        index = int(key)
        if open_from is not None and not 0 <= index < open_from:
            rest = self.unknowns.name_of(variable.items[str(open_from)].chars[:1] or "?")
            if rest.startswith(ARGUMENTS) and index >= 0 and len(variable.items) == open_from + 1:
                return self.outside(f"{index - open_from + 1}{rest[1:]}")
            return self.unknown(name)
        if index < 0:
            index += max(map(int, variable.items), default=-1) + 1
        return variable.items.get(str(index))

    def assign(self, name: str, value: Text, span: Span, key: str = "0") -> None:
        old = self.state.variables.get(name) or Variable({}, span)
        self.budget.spend(len(old.items) // 8)
        if "i" in old.attributes:
            value = self.number_text(self.evaluate(value.chars))
        elif not old.attributes.isdisjoint("lun"):
            value = self.unknown(name)
        attributes = old.attributes | ({"x"} if "a" in self.state.options else set())
        if "A" not in attributes and key != "0":
            attributes |= {"a"}
        if old.open_from is not None or not is_known(key) or (key[:1] == "-" and "A" not in attributes):
            self.state.variables[name] = Variable.of([self.unknown(name, Kind.LIST)], span, attributes)
        else:
            self.state.variables[name] = Variable({**old.items, key: value}, span, attributes)

    def set_arguments(self, arguments: list[Text]) -> None:
        self.state.variables[ARGUMENTS] = Variable.of(arguments, self.span, frozenset("a"))

    def forget_variables(self) -> None:
        """Makes every variable unknown, after something that may have set any of them."""
        self.budget.spend(10 * len(self.state.variables))
        self.state.takes_defaults = False
        for name, variable in self.state.variables.items():
            if NAME.fullmatch(name) and name not in ("IFS", "BASH_SOURCE"):
                value = self.unknowns.fresh(name, Kind.LIST if variable.is_array else Kind.ANYTHING)
                self.state.variables[name] = replace(variable, items={"0": Text.at(value, variable.span)})

    def evaluate(self, expression: str) -> int | None:
        return evaluate(expression, self, self.budget)

    def number_text(self, number: int | None) -> Text:
        return self.unknown("number", Kind.ONE_WORD) if number is None else self.made(str(number))

    def read_number(self, name: str, index: int) -> str:
        variable = self.lookup(name)
        is_keyed = variable and "A" in variable.attributes
        return ((self.unknown(name) if is_keyed else self.item(name, str(index))) or Text()).chars

    def write_number(self, name: str, index: int, value: int | None) -> None:
        self.assign(name, self.number_text(value), self.span, str(index))

    def emit(self, text: Text | None) -> None:
        """Prints. None stands for output that cannot be known."""
        if self.state.output is not None:
            self.state.output += self.unknown("output", Kind.LIST) if text is None else text
            self.budget.spend(len(self.state.output) // 8)

    def file_at(self, path: Text) -> File | None:
        return self.state.files.get(paths.resolve(self.state.directory, path.chars))

    def write_file(self, path: str, text: Text | None, appends: bool = False) -> None:
        """Records a write to a resolved path. None stands for contents that cannot be known."""
        if path.startswith("/dev/"):
            return
        is_whole = text is not None and Kind.LIST not in kinds_in(text.chars)
        text = text or Text()
        if appends and (old := self.state.files.get(path)):
            file = replace(old, text=old.text + text, is_whole=old.is_whole and is_whole)
        else:
            file = File(text, self.span, is_whole and not appends, frozenset({len(self.versions)}))
        self.budget.spend(len(file.text) // 8)
        self.state.files[path] = file
        self.versions.update(dict.fromkeys(file.beginnings, file))
